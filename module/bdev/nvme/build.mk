module/bdev/nvme.uses := nvme
