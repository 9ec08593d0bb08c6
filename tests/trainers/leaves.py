"""A generated data set in the layout of Kaggle's cassava competition. A class is a colour."""

import json
import random

from PIL import Image

CLASSES = ["Blight (CBB)", "Brown Streak (CBSD)", "Green Mottle (CGM)", "Mosaic (CMD)", "Healthy"]
COLOURS = [(200, 40, 40), (40, 200, 40), (40, 40, 200), (200, 200, 40), (40, 200, 200)]
TEST_LABELS = {"t0.jpg": 3, "t1.jpg": 0, "t2.jpg": 4}


def write_leaves(folder, per_class=13):
    noise = random.Random(0)
    labels = {f"{1000 + number}.jpg": number % 5 for number in range(5 * per_class)}
    for subfolder, images in [("train_images", labels), ("test_images", TEST_LABELS)]:
        (folder / subfolder).mkdir(parents=True)
        for name, label in images.items():
            speckles = Image.frombytes("RGB", (80, 60), noise.randbytes(3 * 80 * 60))
            Image.blend(Image.new("RGB", (80, 60), COLOURS[label]), speckles, 0.3).save(
                folder / subfolder / name
            )
    (folder / "train.csv").write_text("image_id,label\n" + "".join(f"{n},{k}\n" for n, k in labels.items()))
    (folder / "label_num_to_disease_map.json").write_text(json.dumps(dict(enumerate(CLASSES))))
    return folder
