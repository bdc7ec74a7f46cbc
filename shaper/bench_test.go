package shaper

import (
	"context"
	"fmt"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir/internal/admit"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/quota"
)

func waiting(g *Group) (n int) {
	for _, k := range g.Stats() {
		n += k.Waiting
	}
	return n
}

// spreads are the ways in which calls can differ.
var spreads = []struct {
	name string
	call func(name string) *admit.Call
}{
	{"waiters", func(string) *admit.Call { return &admit.Call{MaxWait: time.Hour} }},
	{"tenants", func(name string) *admit.Call { return &admit.Call{Tenant: name, MaxWait: time.Hour} }},
	{"partitions", func(name string) *admit.Call { return &admit.Call{Partition: name, MaxWait: time.Hour} }},
	{"keys", func(name string) *admit.Call { return &admit.Call{Key: name, MaxWait: time.Hour} }},
}

func BenchmarkAtOnce(b *testing.B) {
	for _, spread := range spreads[1:] {
		for _, n := range []int{10, 100_000} {
			b.Run(fmt.Sprint(spread.name, "=", n), func(b *testing.B) {
				g := New(config(quota.PerSecond(1e12)))
				defer g.Close()
				calls := make([]*admit.Call, n)
				for i := range calls {
					calls[i] = spread.call(strconv.Itoa(i))
					pass(g, calls[i])
				}
				b.ReportAllocs()
				for i := 0; b.Loop(); i++ {
					if r := pass(g, calls[i%n]); r != nil {
						b.Fatal(r)
					}
				}
			})
		}
	}
}

// BenchmarkQueued passes one slot from caller to caller, so that each call goes
// through the queue. The limit is a route's, which all partitions wait for.
func BenchmarkQueued(b *testing.B) {
	route := &admit.Route{Pattern: "/", Limits: []quota.Limit{{Count: 1, Algorithm: quota.Concurrent}}}
	for _, spread := range spreads[:3] {
		for _, n := range []int{10, 100_000} {
			b.Run(fmt.Sprint(spread.name, "=", n), func(b *testing.B) {
				var callers sync.WaitGroup
				defer callers.Wait()
				g := New(config(quota.PerSecond(1e12)))
				defer g.Close()
				permits := make(chan Permit, 1)
				for i := range n + 1 {
					c := spread.call(strconv.Itoa(i))
					c.Route = route
					callers.Go(func() {
						for {
							var p Permit
							if g.Wait(context.Background(), c, &p) != nil {
								return
							}
							p.Done(time.Now(), &admit.Outcome{})
							permits <- p
						}
					})
				}
				for waiting(g) < n {
					time.Sleep(10 * time.Millisecond)
				}
				b.ReportAllocs()
				for b.Loop() {
					p := <-permits
					p.Release()
				}
			})
		}
	}
}

func liveHeap() int64 {
	runtime.GC()
	var m runtime.MemStats
	runtime.ReadMemStats(&m)
	return int64(m.HeapAlloc)
}

// BenchmarkWaiterMemory reports the heap that a waiting call takes beyond what
// its goroutine needs to block.
func BenchmarkWaiterMemory(b *testing.B) {
	const n = 100_000
	for _, spread := range spreads[:2] {
		b.Run(spread.name, func(b *testing.B) {
			for b.Loop() {
				g := New(config(quota.Limit{Count: 1, Algorithm: quota.Concurrent}))
				if r := g.Wait(b.Context(), spread.call(""), new(Permit)); r != nil {
					b.Fatal(r)
				}
				var callers sync.WaitGroup
				begin := make(chan struct{})
				for i := range n {
					c := spread.call(strconv.Itoa(i))
					callers.Go(func() {
						<-begin
						pass(g, c)
					})
				}
				before := liveHeap()
				for close(begin); waiting(g) < n; {
					time.Sleep(10 * time.Millisecond)
				}
				b.ReportMetric(float64(liveHeap()-before)/n, "B/waiter")
				g.Close()
				callers.Wait()
			}
		})
	}
}

// BenchmarkPace reports how much of a limit is used on the real clock.
func BenchmarkPace(b *testing.B) {
	for _, shared := range []bool{false, true} {
		for _, rate := range []int64{100, 10_000, 100_000} {
			b.Run(fmt.Sprint("shared=", shared, "/rate=", rate), func(b *testing.B) {
				cfg := config(quota.PerSecond(rate))
				if shared {
					cfg.Backend = new(storetest.Shared)
				}
				var callers sync.WaitGroup
				defer callers.Wait()
				g := New(cfg)
				defer g.Close()
				var sent atomic.Int64
				for range 64 {
					callers.Go(func() {
						for pass(g, &admit.Call{MaxWait: time.Minute}) == nil {
							sent.Add(1)
						}
					})
				}
				for b.Loop() {
					time.Sleep(time.Second)
				}
				b.ReportMetric(100*float64(sent.Load())/b.Elapsed().Seconds()/float64(rate), "%used")
			})
		}
	}
}
