$(dir).uses := app bdev
$(dir).modules := bdev
