"""The lab's AWS: moto, behind a layer that adds what moto lacks and refuses what AWS would."""
