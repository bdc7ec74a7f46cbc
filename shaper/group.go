// Package shaper lets calls out of the queue as the store grants them slots,
// and learns from the replies how fast to go.
//
// It is weir's engine, and not for direct use: its functions take internal
// types. Use weir.Transport.
package shaper

import (
	"context"
	"crypto/rand"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/store"
	"github.com/weir/weir/quota"
)

type micros = store.Micros

const (
	forever micros = 1 << 62

	sweepEvery = time.Minute
	// idleFor is how long an unused key, partition or lane is kept.
	idleFor = 10 * store.Minute
)

// A Group holds one shaper for each key. It is safe for concurrent use.
type Group struct {
	cfg     admit.Config
	replica string
	start   time.Time // the zero of this process's clock
	unwatch func()

	shapers sync.Map // key → *shaper
	// first spares a program with one key the map.
	first  atomic.Pointer[shaper]
	closed atomic.Bool

	mu      sync.Mutex // guards what follows, and adding to shapers
	keys    int
	janitor *time.Timer // nil while there are no keys
}

// New returns a Group. It runs nothing until calls arrive.
func New(cfg *admit.Config) *Group {
	// The clock starts at one second, so that zero can stand for "never".
	g := &Group{cfg: *cfg, start: time.Now().Add(-time.Second), unwatch: func() {}}
	if cfg.Backend != nil {
		g.replica = rand.Text()[:10]
		g.unwatch = cfg.Backend.Watch(g.notice)
	}
	return g
}

// now reads the process's monotonic clock. A shaper's offset turns a reading
// into the store's time.
func (g *Group) now() micros { return micros(time.Since(g.start) / time.Microsecond) }

func (g *Group) at(t time.Time) micros { return micros(t.Sub(g.start) / time.Microsecond) }

// Wait blocks until one attempt of c may go, and fills in p; or says why it may
// not, and then only p's Waited is valid.
func (g *Group) Wait(ctx context.Context, c *admit.Call, p *Permit) *admit.Refusal {
	*p = Permit{method: c.Method, path: c.Path}
	if ctx.Err() != nil {
		return &admit.Refusal{Reason: admit.Canceled}
	}
	deadline := forever
	if d, ok := ctx.Deadline(); ok {
		deadline = g.at(d)
	}
	s, r := g.lock(c.Key)
	if r != nil {
		return r
	}
	w, r := s.admit(c, deadline, g.now(), p)
	s.unlock()
	if w == nil {
		return r
	}
	select {
	case <-w.decided:
	case <-ctx.Done():
		s.cancel(w)
	}
	*p = w.permit
	return w.refusal
}

// lock returns the key's shaper, locked.
func (g *Group) lock(key string) (*shaper, *admit.Refusal) {
	for {
		s := g.find(key)
		if s == nil {
			var r *admit.Refusal
			if s, r = g.add(key); r != nil {
				return nil, r
			}
		}
		s.mu.Lock()
		if !s.evicted {
			return s, nil
		}
		s.mu.Unlock()
	}
}

func (g *Group) find(key string) *shaper {
	if s := g.first.Load(); s != nil && s.key == key {
		return s
	}
	v, _ := g.shapers.Load(key)
	s, _ := v.(*shaper)
	return s
}

func (g *Group) all(yield func(*shaper) bool) {
	g.shapers.Range(func(_, s any) bool { return yield(s.(*shaper)) })
}

func (g *Group) add(key string) (*shaper, *admit.Refusal) {
	g.mu.Lock()
	defer g.mu.Unlock()
	switch s := g.find(key); {
	case s != nil:
		return s, nil
	case g.closed.Load():
		return nil, &admit.Refusal{Reason: admit.Closed}
	case g.keys >= g.cfg.MaxKeys:
		return nil, &admit.Refusal{Reason: admit.QueueFull, Detail: fmt.Sprintf("%d keys are in use (MaxKeys)", g.keys)}
	}
	// The key is often part of a URL, which it would otherwise keep alive.
	s := newShaper(g, strings.Clone(key))
	g.first.CompareAndSwap(nil, s)
	g.shapers.Store(s.key, s)
	if g.keys++; g.janitor == nil {
		g.janitor = time.AfterFunc(sweepEvery, g.sweep)
	}
	return s, nil
}

// sweep forgets what has been idle. It is the only timer that idle keys have.
func (g *Group) sweep() {
	evicted := 0
	for s := range g.all {
		s.mu.Lock()
		if s.evicted = s.sweep(g.now()); s.evicted {
			g.first.CompareAndSwap(s, nil)
			g.shapers.Delete(s.key)
			evicted++
		}
		s.mu.Unlock()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.keys -= evicted; g.keys == 0 || g.closed.Load() {
		g.janitor = nil
		return
	}
	g.janitor.Reset(sweepEvery)
}

// SetPartitionLimits changes a partition's limits for calls that are waiting.
func (g *Group) SetPartitionLimits(key, partition string, limits []quota.Limit) {
	s := g.find(key)
	if s == nil {
		return
	}
	s.mu.Lock()
	defer s.unlock()
	if p := s.partitions[partition]; p != nil && !slices.Equal(p.limits, limits) {
		s.setLimits(p, limits)
		s.pump(g.now())
	}
}

// notice passes on what another replica has published.
func (g *Group) notice(n store.Notice) {
	if n.Key == "" {
		for s := range g.all {
			s.notice(n)
		}
	} else if s := g.find(n.Key); s != nil && n.Replica != g.replica {
		s.notice(n)
	}
}

// Stats returns a snapshot of each key, in order.
func (g *Group) Stats() []admit.KeyStats {
	var stats []admit.KeyStats
	for s := range g.all {
		stats = append(stats, s.stats())
	}
	slices.SortFunc(stats, func(a, b admit.KeyStats) int { return strings.Compare(a.Key, b.Key) })
	return stats
}

// Close refuses all waiting and later calls, and returns once the store has
// heard what was left to tell. Permits that are out stay valid.
func (g *Group) Close() {
	g.mu.Lock()
	again := g.closed.Swap(true)
	if g.janitor != nil {
		g.janitor.Stop()
	}
	g.mu.Unlock()
	if again {
		return
	}
	g.unwatch()
	var flushing []<-chan struct{}
	for s := range g.all {
		if done := s.close(); done != nil {
			flushing = append(flushing, done)
		}
	}
	for _, done := range flushing {
		<-done
	}
}
