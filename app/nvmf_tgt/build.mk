$(dir).uses := app nvmf
$(dir).modules := bdev $(if $(wildcard lib/nvmf/*.c),nvmf)
