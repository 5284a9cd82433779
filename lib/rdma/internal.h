#pragma once

#include <pollux/rdma.h>

/* Marks the device of that context, if there is one, as gone. It calls nobody. */
void rdma_device_mark_removed(const struct ibv_context *verbs);
/* Returns 0, or -1 with errno set. */
int rdma_set_nonblocking(int fd);
