# BRACS. Save this beside BRACS.xlsx; slides may lie anywhere below. In situ and invasive carcinoma
# are cancer here, and the atypias are not. Its outlines are .qpdata: export them from QuPath as
# GeoJSON and add an `annotations` pattern to use them.
# Unconfirmed: the slides' folders and extension.
sources:
  - table: BRACS.xlsx
    sheet: WSI_Information
    exclude: {Patient Id: 67, Set: Validation} # this patient is in Training too
    columns: {slide_id: WSI Filename, label: WSI label, split: Set}
    values: {patient_id: "BRACS-{Patient Id}"}
    labels: {cancer: [DCIS, IC], benign: [N, PB, UDH, FEA, ADH]}
    slides: "**/{slide_id}.svs"
