$(dir).uses := nvme
