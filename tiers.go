package weir

import (
	"container/list"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/shaper"
)

const (
	lookupTimeout = 5 * time.Second
	lookupRetry   = 5 * time.Second // after a failure, unless the TTL is shorter
	tierMemory    = time.Hour       // how long an unused answer outlives its TTL

	// lookupGrace is granted even to a call that may not wait, or each
	// partition's first such call would fail however quick the lookup.
	lookupGrace = 20 * time.Millisecond

	lookingUp = "looking up the partition's limits"
)

// tiers caches the answers of Config.PartitionLimits, and keeps fresh those of
// the partitions that have calls under way.
type tiers struct {
	cfg      *Config
	shaper   *shaper.Group
	observer *observer
	ctx      context.Context // ends when the Transport closes
	cancel   context.CancelFunc
	fetches  sync.WaitGroup

	mu   sync.Mutex
	all  map[tierID]*tier
	idle list.List // of the tiers with no call and no fetch, longest unused first
	// sweeper is set while any tier is idle.
	sweeper *time.Timer
}

type tierID struct{ key, partition string }

// A tier is one partition's entry.
type tier struct {
	id     tierID
	limits atomic.Pointer[[]quota.Limit] // the last good answer, if any
	// first is closed when the first fetch ends or runs out of time, whether or
	// not the lookup has returned.
	first <-chan struct{}

	// The fields below are guarded by tiers.mu.
	calls    int
	fetching bool
	expires  time.Time
	timer    *time.Timer   // runs only while there are calls and no fetch
	idle     *list.Element // nil while in use
}

func (t *tier) current() []quota.Limit {
	if limits := t.limits.Load(); limits != nil {
		return *limits
	}
	return nil
}

func newTiers(cfg *Config, group *shaper.Group, o *observer) *tiers {
	ctx, cancel := context.WithCancel(context.Background())
	return &tiers{cfg: cfg, shaper: group, observer: o, ctx: ctx, cancel: cancel, all: make(map[tierID]*tier)}
}

// acquire returns a partition's tier, whose first lookup may still be under way.
// The caller must release it.
func (ts *tiers) acquire(id tierID) (*tier, *admit.Refusal) {
	now := time.Now()
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t := ts.all[id]
	switch {
	case ts.ctx.Err() != nil:
		return nil, &admit.Refusal{Reason: admit.Closed}
	case t == nil:
		if len(ts.all) >= ts.cfg.MaxPartitions {
			oldest := ts.oldestLocked()
			if oldest == nil {
				return nil, &admit.Refusal{Reason: admit.QueueFull, Detail: "too many partitions"}
			}
			ts.forgetLocked(oldest)
		}
		// The names may be slices of something much larger.
		t = &tier{id: tierID{strings.Clone(id.key), strings.Clone(id.partition)}}
		ts.all[t.id] = t
	case t.calls >= ts.cfg.MaxQueue && !isDone(t.first):
		return nil, &admit.Refusal{Reason: admit.QueueFull, Detail: lookingUp}
	}
	if t.calls++; t.calls == 1 {
		ts.scheduleLocked(t, now)
	}
	return t, nil
}

// await waits for t's first lookup, for at most maxWait unless that is negative.
func (ts *tiers) await(ctx context.Context, t *tier, maxWait time.Duration) *admit.Refusal {
	var tooLong <-chan time.Time
	if maxWait >= 0 {
		tooLong = time.After(max(maxWait, lookupGrace))
	}
	select {
	case <-t.first:
		if ts.ctx.Err() != nil {
			return &admit.Refusal{Reason: admit.Closed}
		}
		return nil
	case <-tooLong:
		return &admit.Refusal{Reason: admit.WaitTooLong, Detail: lookingUp}
	case <-ctx.Done():
		return &admit.Refusal{Reason: admit.Canceled}
	}
}

func (ts *tiers) release(t *tier) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t.calls--; t.calls == 0 {
		ts.restLocked(t)
	}
}

// scheduleLocked sees to the next fetch of a tier that has calls.
func (ts *tiers) scheduleLocked(t *tier, now time.Time) {
	if t.idle != nil {
		ts.idle.Remove(t.idle)
		t.idle = nil
	}
	switch left := t.expires.Sub(now); {
	case t.fetching || ts.ctx.Err() != nil:
	case left <= 0:
		ctx, cancel := context.WithTimeout(ts.ctx, lookupTimeout)
		if t.first == nil {
			t.first = ctx.Done()
		}
		t.fetching = true
		ts.fetches.Go(func() {
			defer cancel()
			ts.fetch(ctx, t)
		})
	case t.timer == nil:
		t.timer = time.AfterFunc(left, func() { ts.expire(t) })
	default:
		t.timer.Reset(left)
	}
}

func (ts *tiers) restLocked(t *tier) {
	if t.timer != nil {
		t.timer.Stop()
	}
	if !t.fetching {
		t.idle = ts.idle.PushBack(t)
		ts.planSweepLocked()
	}
}

func (ts *tiers) planSweepLocked() {
	if ts.sweeper == nil && ts.idle.Len() > 0 && ts.ctx.Err() == nil {
		ts.sweeper = time.AfterFunc(tierMemory/4, ts.sweep)
	}
}

// sweep forgets the idle tiers that are long out of date.
func (ts *tiers) sweep() {
	now := time.Now()
	ts.mu.Lock()
	defer ts.mu.Unlock()
	before := len(ts.all)
	for t := ts.oldestLocked(); t != nil && now.Sub(t.expires) >= tierMemory; t = ts.oldestLocked() {
		ts.forgetLocked(t)
	}
	if len(ts.all) < before/2 {
		// A map never gives its memory back.
		ts.all = maps.Collect(maps.All(ts.all))
	}
	ts.sweeper = nil
	ts.planSweepLocked()
}

// oldestLocked returns the tier that has been idle longest, or nil.
func (ts *tiers) oldestLocked() *tier {
	if oldest := ts.idle.Front(); oldest != nil {
		return oldest.Value.(*tier)
	}
	return nil
}

func (ts *tiers) forgetLocked(t *tier) {
	ts.idle.Remove(t.idle)
	delete(ts.all, t.id)
}

func (ts *tiers) expire(t *tier) {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	if t.calls > 0 {
		ts.scheduleLocked(t, time.Now())
	}
}

func (ts *tiers) fetch(ctx context.Context, t *tier) {
	ttl := ts.cfg.PartitionLimitsTTL
	limits, err := ts.lookUp(ctx, t.id)
	if err == nil {
		t.limits.Store(&limits)
		// Even if unchanged: a call may have queued with the answer before last.
		ts.shaper.SetPartitionLimits(t.id.key, t.id.partition, limits)
	} else {
		ttl = min(ttl, lookupRetry)
		if ts.observer != nil && ts.ctx.Err() == nil {
			failure := &maskedError{"PartitionLimits", err}
			ts.observer.emit(context.Background(), &Event{Kind: EventLookupFailed, Key: t.id.key, Err: failure})
		}
	}

	now := time.Now()
	ts.mu.Lock()
	defer ts.mu.Unlock()
	t.fetching, t.expires = false, now.Add(ttl)
	if t.calls > 0 {
		ts.scheduleLocked(t, now)
	} else {
		ts.restLocked(t)
	}
}

// lookUp asks the caller's function. No caller could recover a panic on this
// goroutine, so one counts as a failure.
func (ts *tiers) lookUp(ctx context.Context, id tierID) (limits []quota.Limit, err error) {
	defer func() {
		if v := recover(); v != nil {
			err = fmt.Errorf("%w: %v", plainError("it panicked"), v)
		}
	}()
	if limits, err = ts.cfg.PartitionLimits(ctx, id.key, id.partition); err != nil {
		return nil, err
	}
	if err := validateLimits("limits", limits); err != nil {
		return nil, plainError(err.Error())
	}
	return slices.Clone(limits), nil
}

// stop cancels the fetches. It takes the lock so that none starts afterwards.
func (ts *tiers) stop() {
	ts.mu.Lock()
	defer ts.mu.Unlock()
	ts.cancel()
	if ts.sweeper != nil {
		ts.sweeper.Stop()
	}
}
