module/nvmf/tcp.uses := pdu
