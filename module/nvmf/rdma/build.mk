module/nvmf/rdma.uses := rdma
