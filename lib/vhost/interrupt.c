/* Decides when to interrupt the guest. */
#include "queue.h"

static void interrupt(const struct vhost_queue *queue)
{
	if (queue->settings.call_fd >= 0)
		plx_guest_interrupt(queue->settings.call_fd);
}

/* Only a "no" needs the fence, which waits for the guest's core to give up the used ring. */
static bool driver_waits(const struct vhost_queue *queue)
{
	if (queue->layout->wants_interrupt(queue, queue->unannounced))
		return true;
	/* Pairs with the driver's fence: either it sees our entries, or we see that it waits. */
	atomic_thread_fence(memory_order_seq_cst);
	return queue->layout->wants_interrupt(queue, queue->unannounced);
}

static void decide(struct vhost_queue *queue)
{
	if (driver_waits(queue)) {
		interrupt(queue);
		queue->next_interrupt = plx_now() + queue->interrupt_gap_ticks;
	}
	queue->unannounced = 0;
}

static void decide_late(struct plx_timer *timer)
{
	decide(plx_container_of(timer, struct vhost_queue, interrupt_timer));
}

/* The gap is delay_base_us * (rate - threshold) / threshold, and at most one window. */
static void measure_rate(struct vhost_queue *queue, unsigned request_count)
{
	const struct vhost_coalescing *rule = &queue->settings.coalescing;
	uint64_t second = plx_ticks_per_second(), window = second / VHOST_RATE_WINDOWS_PER_SECOND;
	uint64_t elapsed = plx_now() - queue->window_began;

	queue->window_requests += request_count;
	if (elapsed < window)
		return;

	uint64_t iops = queue->window_requests * second / elapsed;
	uint64_t excess = iops - plx_min(iops, rule->iops_threshold);
	uint64_t gap_us = plx_min(rule->delay_base_us * excess / rule->iops_threshold, UINT32_MAX);

	queue->interrupt_gap_ticks = plx_min(plx_ticks_from_us(gap_us), window);
	queue->window_began = plx_now();
	queue->window_requests = 0;
}

void vhost_interrupt_consider(struct vhost_queue *queue, unsigned request_count)
{
	if (plx_unlikely(queue->settings.coalescing.delay_base_us)) {
		measure_rate(queue, request_count);
		if (queue->interrupt_timer.is_pending)
			return;
		if (plx_now() < queue->next_interrupt) {
			queue->interrupt_timer.fire = decide_late;
			plx_timer_start_at(&queue->interrupt_timer, queue->next_interrupt);
			return;
		}
	}
	decide(queue);
}

void vhost_interrupt_force(struct vhost_queue *queue)
{
	plx_timer_stop(&queue->interrupt_timer);
	queue->unannounced = 0;
	interrupt(queue);
}
