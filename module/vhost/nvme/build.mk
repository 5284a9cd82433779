$(dir).uses := nvmf
$(dir).needs := module/nvmf/vfio_user
