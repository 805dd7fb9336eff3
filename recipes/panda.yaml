# PANDA. Save this beside train.csv. The two centres' masks give other meanings to the same values.
# Radboud marks glands only, so train with min_tumor_coverage=0.2 or so. There are no patient ids.
# For task=grading, remove the two `labels` lines. Only Radboud's masks grade regions.
# Unconfirmed: whether near-duplicate sections exist, which a split by slide could not keep apart.
sources:
  - table: train.csv
    where: {data_provider: radboud}
    columns: {slide_id: image_id, label: isup_grade, dataset: data_provider}
    labels: {benign: 0, cancer: [1, 2, 3, 4, 5]}
    slides: train_images/{slide_id}.tiff
    annotations: train_label_masks/{slide_id}_mask.tiff
    classes: {gleason3: 3, gleason4: 4, gleason5: 5, normal: 2, stroma: 1}
  - table: train.csv
    where: {data_provider: karolinska}
    columns: {slide_id: image_id, label: isup_grade, dataset: data_provider}
    labels: {benign: 0, cancer: [1, 2, 3, 4, 5]}
    slides: train_images/{slide_id}.tiff
    annotations: train_label_masks/{slide_id}_mask.tiff
    classes: {tumor: 2, normal: 1}
