# GTEx prostate. Save this beside the histology table and a slides/ folder of <sample id>.svs.
# Some donors had incidental cancer. The words below screen the notes, but do read them yourself.
# Unconfirmed: the table's file name, and how the notes word a neoplasm.
sources:
  - table: GTEx Portal.csv
    where: {Tissue: Prostate}
    exclude: {Pathology Notes: ["*carcinoma*", "*cancer*", "*gleason*", "*neoplas*", "*malignan*"]}
    columns: {slide_id: Tissue Sample ID}
    values: {label: benign, dataset: GTEx}
    slides: "slides/{slide_id}.svs"
