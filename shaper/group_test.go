package shaper

import (
	"context"
	"strconv"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir/headers"
	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/queue"
	"github.com/weir/weir/quota"
)

func config(limits ...quota.Limit) *admit.Config {
	return &admit.Config{
		Limits: limits, MaxQueue: 1e6, MaxKeys: 1e6, MaxPartitions: 1e6, MaxHold: time.Hour,
		Breaker: admit.Breaker{FailureRatio: 0.5, MinCalls: 10, Cooldown: time.Second, MaxCooldown: time.Minute},
	}
}

// bothStores runs f on virtual time, without a shared store and with one.
func bothStores(t *testing.T, cfg *admit.Config, f func(*testing.T, *Group)) {
	for _, name := range []string{"alone", "shared"} {
		t.Run(name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				if name == "shared" {
					cfg.Backend = &storetest.Shared{Latency: 100 * time.Microsecond}
				}
				g := New(cfg)
				defer g.Close()
				f(t, g)
			})
		})
	}
}

// answer makes one call, which gets the given reply at once.
func answer(ctx context.Context, g *Group, c *admit.Call, reply headers.Report) *admit.Refusal {
	var p Permit
	r := g.Wait(ctx, c, &p)
	if r == nil {
		if p.Done(time.Now(), &admit.Outcome{Report: reply}); p.Leased() {
			p.Release()
		}
	}
	return r
}

func pass(g *Group, c *admit.Call) *admit.Refusal {
	return answer(context.Background(), g, c, headers.Report{})
}

// running names what s has running, of goroutines and timers.
func (s *shaper) running() (names []string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	note := func(name string, on bool) {
		if on {
			names = append(names, name)
		}
	}
	for l := range s.allLanes {
		note("a lane", l.alarm.at != 0)
		for g := range l.gates {
			note(g.detail, g.alarm.at != 0)
		}
	}
	if k := s.link; k != nil {
		note("the link", k.running || k.flush.at != 0 || k.renew.at != 0)
	}
	return names
}

func TestIdleKeyRunsNothing(t *testing.T) {
	bothStores(t, config(quota.PerMinute(10), quota.Limit{Count: 2, Algorithm: quota.Concurrent}), func(t *testing.T, g *Group) {
		route := &admit.Route{Pattern: "/", Limits: []quota.Limit{quota.PerMinute(1)}}
		ctx, cancel := context.WithCancel(t.Context())
		var callers sync.WaitGroup
		for i := range 60 {
			c := &admit.Call{Partition: strconv.Itoa(i / 2), MaxWait: time.Hour}
			if i%2 == 0 {
				c.Route = route
			}
			callers.Go(func() { answer(ctx, g, c, headers.Report{}) })
		}
		time.Sleep(20 * time.Second)
		if len(g.find("").running()) == 0 {
			t.Error("nothing will wake the waiting calls")
		}
		cancel()
		callers.Wait()
		time.Sleep(time.Second / 4)
		if left := g.find("").running(); len(left) > 0 {
			t.Errorf("still running: %q", left)
		}
	})
}

func TestIdleKeysAndPartitionsAreForgotten(t *testing.T) {
	bothStores(t, config(quota.PerSecond(1000)), func(t *testing.T, g *Group) {
		for i := range 1000 {
			pass(g, &admit.Call{Key: strconv.Itoa(i), MaxWait: time.Second})
			pass(g, &admit.Call{Key: "busy", Partition: strconv.Itoa(i), MaxWait: time.Second})
		}
		for range 12 {
			pass(g, &admit.Call{Key: "busy", MaxWait: time.Second})
			time.Sleep(time.Minute)
		}
		if stats := g.Stats(); len(stats) != 1 || len(stats[0].Partitions) != 1 {
			t.Fatalf("%d keys are left, want one with one partition", len(stats))
		}
		time.Sleep(12 * time.Minute)
		g.mu.Lock()
		defer g.mu.Unlock()
		if g.keys != 0 || g.janitor != nil || g.first.Load() != nil {
			t.Errorf("left: %d keys, janitor %p, first key %p", g.keys, g.janitor, g.first.Load())
		}
	})
}

func TestIdlenessLiftsNoHoldAndRefillsNoLimit(t *testing.T) {
	bothStores(t, config(quota.PerDay(2)), func(t *testing.T, g *Group) {
		spent, held := &admit.Call{Key: "spent"}, &admit.Call{Key: "held"}
		pass(g, spent)
		pass(g, spent)
		answer(t.Context(), g, held, headers.Report{Throttled: true, NotApplied: true, RetryAfter: 50 * time.Minute})
		time.Sleep(45 * time.Minute)
		for _, c := range []*admit.Call{spent, held} {
			if r := pass(g, c); r == nil || r.Reason != admit.WaitTooLong {
				t.Errorf("%s: got %+v, want WaitTooLong", c.Key, r)
			}
		}
	})
}

func TestKeysAndPartitionsAreBounded(t *testing.T) {
	cfg := config()
	cfg.MaxKeys, cfg.MaxPartitions = 2, 2
	bothStores(t, cfg, func(t *testing.T, g *Group) {
		for _, c := range []*admit.Call{{Key: "a"}, {Key: "b"}, {Key: "a", Partition: "x"}} {
			if r := pass(g, c); r != nil {
				t.Fatalf("%+v: %+v", c, r)
			}
		}
		beyond := map[string]*admit.Call{"MaxKeys": {Key: "c"}, "MaxPartitions": {Key: "a", Partition: "y"}}
		for field, c := range beyond {
			if r := pass(g, c); r == nil || r.Reason != admit.QueueFull || !strings.Contains(r.Detail, field) {
				t.Errorf("got %+v, want QueueFull naming %s", r, field)
			}
		}
		time.Sleep(12 * time.Minute)
		for field, c := range beyond {
			if r := pass(g, c); r != nil {
				t.Errorf("%s, once the others are idle: %+v", field, r)
			}
		}
	})
}

func TestCrowdAtOneGateKeepsPriorityAndStarvesNone(t *testing.T) {
	bothStores(t, config(), func(t *testing.T, g *Group) {
		route := &admit.Route{Pattern: "/", Limits: []quota.Limit{quota.PerSecond(10)}}
		var mu sync.Mutex
		sent := make(map[queue.Priority]int)
		for i := range 10 * crowd {
			c := &admit.Call{Route: route, Partition: strconv.Itoa(i), Priority: queue.Low + queue.Priority(i%2), MaxWait: -1}
			go func() {
				for pass(g, c) == nil {
					mu.Lock()
					sent[c.Priority]++
					mu.Unlock()
				}
			}()
		}
		time.Sleep(100 * time.Second)
		mu.Lock()
		defer mu.Unlock()
		if low, normal := sent[queue.Low], sent[queue.Normal]; low+normal < 980 || low < 20 || low > 150 {
			t.Errorf("sent %d low and %d normal calls, want about 1000 with up to a tenth low", low, normal)
		}
	})
}
