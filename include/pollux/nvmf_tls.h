/* What a transport that has TLS asks of the NVMe controller. In a control task. */
#pragma once

#include <pollux/nvmf_transport.h>
#include <pollux/sock_tls.h>

/* How many of a port's listeners require TLS. */
enum plx_nvmf_port_tls { PLX_NVMF_TLS_FOR_NONE, PLX_NVMF_TLS_FOR_SOME, PLX_NVMF_TLS_FOR_ALL };

enum plx_nvmf_port_tls plx_nvmf_port_tls(const struct plx_nvmf_port *port);

/*
 * Yields. Gives the key for `psk->identity`, or logs why there is none. The queue may then connect
 * only as that host, to that subsystem: so it must carry no command unless the handshake succeeds.
 */
bool plx_nvmf_queue_find_psk(struct plx_nvmf_queue *queue, struct plx_tls_psk *psk);
