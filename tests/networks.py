"""Networks from libraries. They are kept apart, since timm is slow to import."""

import timm
import torchvision

NETWORKS = {
    "torchvision resnet": lambda: torchvision.models.resnet18(num_classes=10),
    "torchvision mobilenet": lambda: torchvision.models.mobilenet_v3_small(num_classes=10),
    "torchvision vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=10),
    "timm resnet": lambda: timm.create_model("resnet10t", num_classes=10),
    "timm mobilenet": lambda: timm.create_model("mobilenetv2_035", num_classes=10),
    "timm vit": lambda: timm.create_model("vit_tiny_patch16_224", img_size=32, depth=2, num_classes=10),
}
