package weir_test

import (
	"context"
	"fmt"
	"net/http"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func TestBreakerSparesAServerThatRefusesEverything(t *testing.T) {
	for _, c := range []struct {
		status     int
		retryAfter string
		told, warm bool
	}{
		{status: 429, told: true},
		{status: 429, told: true, warm: true},
		{status: 429, warm: true},
		{status: 429},
		{status: 429, told: true, warm: true, retryAfter: "1"},
		{status: 429, warm: true, retryAfter: "20"},
		{status: 503, told: true},
		{status: 503, told: true, warm: true},
		{status: 503, warm: true},
		{status: 503, told: true, warm: true, retryAfter: "1"},
	} {
		simFleets(t, fmt.Sprintf("%+v", c), func(t *testing.T, cfg weir.Config, replicas int) {
			const limit = 40
			var down, opened atomic.Bool
			api := simAPI(t, weirtest.Rule{Limit: limit, Burst: 10, Algorithm: weirtest.TokenBucket})
			broken := &simServer{latency: 40 * time.Millisecond, answer: func(_ *http.Request, h http.Header) int {
				if c.retryAfter != "" {
					h.Set("Retry-After", c.retryAfter)
				}
				return c.status
			}}
			cfg.Base = simRouter(func(req *http.Request) (*http.Response, error) {
				if down.Load() {
					return broken.RoundTrip(req)
				}
				return api.RoundTrip(req)
			})
			cfg.OnEvent = func(_ context.Context, e weir.Event) {
				if e.Circuit == weir.CircuitOpen {
					opened.Store(true)
				}
			}
			if c.told {
				cfg.Limits = []quota.Limit{quota.PerSecond(limit)}
			}
			down.Store(!c.warm)
			load := simLoad(t, 64, "/", simReplicas(t, cfg, replicas)...)
			if c.warm {
				time.Sleep(30 * time.Second)
			}
			if c.warm && opened.Load() {
				t.Error("ordinary probing opened the breaker")
			}
			down.Store(true)
			time.Sleep(10 * time.Minute)
			if n := broken.calls.Load(); n > 200 || !opened.Load() {
				t.Errorf("%d requests reached the server; breaker opened: %v", n, opened.Load())
			}
			down.Store(false)
			time.Sleep(170 * time.Second)
			if n := load.during(10 * time.Second); n < 10*limit*90/100 {
				t.Errorf("%d calls a second, 3 minutes after it healed", n/10)
			}
		})
	}
}
