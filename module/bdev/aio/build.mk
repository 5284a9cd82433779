module/bdev/aio.skip := $(if $(CONFIG_AIO),,y)
module/bdev/aio.ldlibs := -laio
