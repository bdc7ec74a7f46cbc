package redisquota_test

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/redistest"
	"github.com/weir/weir/quota/redisquota"
)

// slowed is a client whose scripts are each held up by a call of wait.
type slowed struct {
	*redis.Client
	wait func()
}

func (c slowed) Process(ctx context.Context, cmd redis.Cmder) error {
	c.wait()
	return c.Client.Process(ctx, cmd)
}

// drawAtOnce draws on n keys together, and counts those that met an outage.
func drawAtOnce(t *testing.T, s *redisquota.Store, n int) int64 {
	var degraded atomic.Int64
	var draws sync.WaitGroup
	for i := range n {
		draws.Go(func() {
			if draw(t, s.Backend(), fmt.Sprint("key", i), "a", allowance(9), 1).Degraded {
				degraded.Add(1)
			}
		})
	}
	draws.Wait()
	return degraded.Load()
}

func TestManyKeysAtOnceAreNotAnOutage(t *testing.T) {
	virtually(t, func(t *testing.T, v *redistest.Virtual) {
		// The client's default pool carries half of the keys in one timeout.
		pool := make(chan struct{}, 10*runtime.GOMAXPROCS(0))
		keys := 2 * cap(pool)
		s := newStore(t, slowed{v.Client(), func() {
			pool <- struct{}{}
			time.Sleep(60 * time.Millisecond)
			<-pool
		}}, redisquota.Config{})
		for range 2 {
			if n := drawAtOnce(t, s, keys); n > 0 {
				t.Fatalf("%d of %d keys met an outage", n, keys)
			}
		}

		v.Freeze()
		began := time.Now()
		if n := drawAtOnce(t, s, keys); n != int64(keys) || time.Since(began) != 100*time.Millisecond {
			t.Errorf("with Redis hung, %d of %d keys met the outage in %v, want all in 100ms", n, keys, time.Since(began))
		}
	})
}

func TestAFirstExchangeWaitsLongerForARedisThatIsAlive(t *testing.T) {
	const ms = time.Millisecond
	for name, c := range map[string]struct {
		delay    time.Duration // of the script, which Redis lacks and so is sent twice
		frozen   bool
		took     time.Duration
		degraded bool
	}{
		"slow":     {delay: 130 * ms, took: 260 * ms},
		"too slow": {delay: 300 * ms, took: 500 * ms, degraded: true},
		"hung":     {frozen: true, took: 100 * ms, degraded: true},
	} {
		t.Run(name, func(t *testing.T) {
			virtually(t, func(t *testing.T, v *redistest.Virtual) {
				v.Freeze()
				if !c.frozen {
					time.AfterFunc(ms, v.Thaw) // the subscription is confirmed during the exchange
				}
				b := newStore(t, slowed{v.Client(), func() { time.Sleep(c.delay) }}, redisquota.Config{}).Backend()
				began := time.Now()
				if x := draw(t, b, "key", "a", allowance(9), 1); x.Degraded != c.degraded || time.Since(began) != c.took {
					t.Errorf("degraded: %t after %v, want %t after %v", x.Degraded, time.Since(began), c.degraded, c.took)
				}
			})
		})
	}
}
