$(dir).uses := load nvme
$(dir).aliases := spdk_nvme_perf
