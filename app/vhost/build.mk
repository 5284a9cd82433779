$(dir).uses := app vhost
$(dir).modules := bdev vhost
