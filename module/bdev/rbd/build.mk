# Ceph's libraries are loaded when first needed, so that a Pollux without them still starts.
module/bdev/rbd.skip := $(if $(CONFIG_RBD),,y)
module/bdev/rbd.ldlibs := -ldl
