# Overall survival in TCGA-KIRC, for task=survival. Save this in the folder that gdc-client
# downloaded the diagnostic slides into, beside the TCGA Clinical Data Resource (Liu et al. 2018).
# Patients without follow-up are left out. The barcode names the site, for hold_out=site.
# Unconfirmed: the layout of the slides, and the spelling of missing times.
sources:
  - slides: "*/TCGA-{site}-{person}-{sample}-{portion}-{section}.*.svs"
    patients: {table: TCGA-CDR-SupplementalTableS1.xlsx, sheet: TCGA-CDR, key: bcr_patient_barcode}
    where: {sample: "01*", section: "DX*", type: KIRC}
    exclude: {OS.time: ["", "0", "-*", "#N/A", "NA"]}
    columns: {time: OS.time, event: OS}
    values: {dataset: TCGA-KIRC}
