$(dir).uses := load bdev
$(dir).modules := bdev
