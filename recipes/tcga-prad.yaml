# TCGA-PRAD's diagnostic slides. Save this in the folder that gdc-client downloaded into.
# The barcode names the patient. Sample 01 is tumour, and DX is paraffin (TS, BS and MS are frozen).
# Unconfirmed: the layout. A few TCGA files state no resolution, and `pcmil check` names them.
sources:
  - slides: "*/TCGA-{site}-{person}-{sample}-{portion}-{section}.*.svs"
    where: {sample: "01*", section: "DX*"}
    values: {label: cancer, dataset: TCGA-PRAD}
