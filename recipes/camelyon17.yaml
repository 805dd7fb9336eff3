# CAMELYON17's 100 labelled patients. Save this beside stages.csv; slides and XML may lie anywhere
# below. File names give the patient. Isolated tumour cells (itc) count as cancer here.
# Unconfirmed: that the official table has the `center` column. If yours lacks it, drop `dataset`.
sources:
  - table: stages.csv
    where: {patient: "*.tif"} # the .zip rows are patients' stages
    columns: {slide_id: patient, label: stage, dataset: center}
    labels: {cancer: [itc, micro, macro], benign: negative}
    slides: "**/{slide_id}.tif"
    annotations: "**/{slide_id}.xml"
    classes: {tumor: metastases, normal: normal}
