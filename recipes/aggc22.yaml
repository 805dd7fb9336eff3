# AGGC22. Save this beside Subset1_Train_image/ and the other unzipped folders.
# It has no validation split, so pcmil carves one from the training patients.
# Unconfirmed: that every slide has cancer, 0.5 µm/px, and the folders of Subset2 and the test sets.
sources:
  - slides: "Subset{subset}_{split}_image/Subset*_{number}.tiff"
    annotations: "Subset{subset}_{split}_annotation/**/{slide_id}/{class}_Mask.tif"
    exclude: {slide_id: Subset1_Train_83} # reported to be corrupt
    values: {label: cancer, dataset: AGGC22, mpp: 0.5}
    classes: {tumor: [G3, G4, G5], normal: Normal, stroma: Stroma}
  # Subset3 scans each specimen on several scanners, and those scans must share a split.
  - slides: "Subset3_{split}_image/{scanner}/Subset3_*_{specimen}_*.tiff"
    annotations: "Subset3_{split}_annotation/**/{slide_id}/{class}_Mask.tif"
    values:
      {label: cancer, dataset: AGGC22, mpp: 0.5, patient_id: "AGGC22-Subset3-{split}-{specimen}"}
    classes: {tumor: [G3, G4, G5], normal: Normal, stroma: Stroma}
