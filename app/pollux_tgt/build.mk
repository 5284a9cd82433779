$(dir).uses := app nvmf vhost
$(dir).modules := bdev nvmf vhost
$(dir).aliases := spdk_tgt
