# DiagSet-B, whose scans have a binary diagnosis. Save this beside DiagSet-B.csv.
# DiagSet-A's patches have no coordinates, so it can give no regions and is left out.
# Unconfirmed: the column names, the spelling of the labels, and the .ndpi format. Match them to
# your copy. If it has a patient or examination column, add it as `patient_id`.
sources:
  - table: DiagSet-B.csv
    columns: {slide_id: scan_id, label: diagnosis}
    labels: {cancer: [C, cancer, 1], benign: [NC, no cancer, 0]}
    values: {dataset: DiagSet}
    slides: "**/{slide_id}.ndpi"
