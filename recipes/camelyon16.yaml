# CAMELYON16. Save this beside training/ and testing/, with each lesion_annotations.zip unzipped
# into a folder of that name. Only tumour is outlined, so train with benign_is_normal=true to get
# non-cancer regions from the normal slides.
# Unconfirmed: that reference.csv has these four columns and no header.
sources:
  - slides: "training/normal/{slide_id}.tif"
    values: {label: normal, split: train}
  - slides: "training/tumor/{slide_id}.tif"
    annotations: "training/lesion_annotations/{slide_id}.xml"
    values: {label: tumor, split: train}
    classes: {tumor: [_0, _1, Tumor], cutout: [_2, Exclusion], ignore: unclassified}
  - table: testing/reference.csv
    header: [slide_id, label, type, size]
    slides: "testing/images/{slide_id}.tif"
    annotations: "testing/lesion_annotations/{slide_id}.xml"
    values: {split: test}
    classes: {tumor: [_0, _1, Tumor], cutout: [_2, Exclusion], ignore: unclassified}
