/* The table of memory that devices may reach, and those who follow it. */
#include <pollux/env.h>

#include <errno.h>
#include <pthread.h>
#include <search.h>
#include <stdlib.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct plx_list observers = PLX_LIST_INIT(observers);
static void *regions;

static int compare(const void *a, const void *b)
{
	uintptr_t left = (uintptr_t)((const struct plx_mem_region *)a)->base;
	uintptr_t right = (uintptr_t)((const struct plx_mem_region *)b)->base;

	return (left > right) - (left < right);
}

int plx_mem_register(const struct plx_mem_region *region)
{
	struct plx_mem_region *copy = malloc(sizeof(*copy));

	if (!copy)
		return -ENOMEM;
	*copy = *region;
	pthread_mutex_lock(&lock);
	struct plx_mem_region **node = tsearch(copy, &regions, compare);
	int result = !node ? -ENOMEM : *node != copy ? -EEXIST : 0;
	if (!result) {
		plx_list_for_each(struct plx_mem_observer, observer, &observers, link)
			observer->added(observer, copy);
	}
	pthread_mutex_unlock(&lock);
	if (result)
		free(copy);
	return result;
}

void plx_mem_unregister(const struct plx_mem_region *region)
{
	pthread_mutex_lock(&lock);
	struct plx_mem_region **node = tfind(region, &regions, compare);
	struct plx_mem_region *copy = node ? *node : NULL;
	if (copy) {
		tdelete(copy, &regions, compare);
		plx_list_for_each(struct plx_mem_observer, observer, &observers, link)
			observer->removed(observer, copy);
	}
	pthread_mutex_unlock(&lock);
	free(copy);
}

/* An observer hears of every region as it joins the list, and again once it has left. */
static void replay(const void *node, VISIT visit, void *arg)
{
	const struct plx_mem_region *region = *(struct plx_mem_region *const *)node;
	struct plx_mem_observer *observer = arg;

	if (visit != postorder && visit != leaf)
		return;
	if (plx_list_is_linked(&observer->link))
		observer->added(observer, region);
	else
		observer->removed(observer, region);
}

void plx_mem_observe(struct plx_mem_observer *observer)
{
	pthread_mutex_lock(&lock);
	plx_list_append(&observers, &observer->link);
	twalk_r(regions, replay, observer);
	pthread_mutex_unlock(&lock);
}

void plx_mem_unobserve(struct plx_mem_observer *observer)
{
	pthread_mutex_lock(&lock);
	plx_list_remove(&observer->link);
	twalk_r(regions, replay, observer);
	pthread_mutex_unlock(&lock);
}
