/* Our own target on a loopback port, for the initiator to attach to. */
#pragma once

#include "subsystem.h"

#include <netinet/in.h>
#include <pollux/nvme.h>
#include <unistd.h>

static inline unsigned free_port(void)
{
	struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
	socklen_t bytes = sizeof(address);
	int fd = socket(AF_INET, SOCK_STREAM, 0);

	REQUIRE(!bind(fd, (struct sockaddr *)&address, bytes) &&
		!getsockname(fd, (struct sockaddr *)&address, &bytes));
	close(fd);
	return ntohs(address.sin_port);
}

/* `trtype` names the target's transport, which speaks NVMe/TCP. */
static inline void loopback_serve(const char *trtype, struct plx_nvme_trid *trid)
{
	unsigned port = free_port();
	char text[128];

	subsystem_prepare(trtype);
	snprintf(text, sizeof(text), "'trtype':'%s','traddr':'127.0.0.1','trsvcid':'%u'", trtype,
		 port);
	subsystem_create(text);
	snprintf(text, sizeof(text), "trtype:TCP traddr:127.0.0.1 trsvcid:%u subnqn:" FUZZ_NQN,
		 port);
	REQUIRE(!plx_nvme_trid_parse(trid, NULL, text, NULL));
}
