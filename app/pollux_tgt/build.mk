$(dir).uses := app nvmf vhost
$(dir).modules := bdev $(if $(wildcard lib/nvmf/*.c),nvmf) vhost
$(dir).aliases := spdk_tgt
