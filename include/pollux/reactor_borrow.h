/*
 * Running a reactor on a thread that belongs to another program, as fio's do.
 *
 * Between enter and leave the caller is the reactor, and its own thread sleeps. That thread takes
 * over again when nobody has entered for a few milliseconds, so timers and control tasks go on
 * while the caller is away. Do not hold or wait for the control lock in between.
 */
#pragma once

#include <pollux/reactor.h>

/* Waits for the reactor's own thread to finish its pass, or for another borrower to leave. */
void plx_reactor_enter(struct plx_reactor *reactor);
/* Runs one pass. With `may_sleep` it sleeps as the reactor would, until any event or timer. */
void plx_reactor_turn(bool may_sleep);
/* Flushes that were asked for since the last pass wait for the next. */
void plx_reactor_leave(void);
