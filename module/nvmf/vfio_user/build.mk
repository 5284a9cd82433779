$(dir).uses := guest
