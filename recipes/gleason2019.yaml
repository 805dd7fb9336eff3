# Gleason2019's training cores; the test cores' masks are withheld. Save this beside "Train Imgs".
# There is no label table, so a core is cancer if most of its raters marked tumour somewhere in it.
# There are no patient ids, so each microarray is kept in one split and there are few to share out.
# Unconfirmed: 0.25 µm/px, and that mask values 1 and 6 are benign.
sources:
  - slides: "Train Imgs/**/slide{array}_core{core}.jpg"
    annotations: "Maps{rater}_T/**/{slide_id}_classimg_nonconvex.png"
    label_from_annotations: true
    values: {dataset: Gleason2019, mpp: 0.25, patient_id: "Gleason2019-{array}"}
    classes: {gleason3: 3, gleason4: 4, gleason5: 5, normal: [1, 6]}
