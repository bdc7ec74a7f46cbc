package redisquota_test

import (
	"context"
	"math"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

// A fleet is Transports with busy callers, and the API that they call.
type fleet struct {
	t       *testing.T
	api     *weirtest.API
	limit   quota.Limit
	began   time.Time
	ctx     context.Context
	callers sync.WaitGroup
}

func newFleet(t *testing.T, limit quota.Limit) *fleet {
	api, err := weirtest.New(weirtest.Config{LogSize: math.MaxInt})
	check(t, err)
	return &fleet{t: t, api: api, limit: limit, began: time.Now(), ctx: t.Context()}
}

func (f *fleet) transport(s quota.Store) *weir.Transport {
	transport, err := weir.New(weir.Config{Base: f.api, Store: s, Limits: []quota.Limit{f.limit}, MaxWait: -1})
	check(f.t, err)
	f.t.Cleanup(func() { transport.Close() })
	return transport
}

// join adds a replica whose callers pause between calls. None may fail.
func (f *fleet) join(s quota.Store, callers int, pause time.Duration) {
	transport := f.transport(s)
	f.t.Cleanup(f.callers.Wait)
	for range callers {
		f.callers.Go(func() {
			for ; f.ctx.Err() == nil; time.Sleep(pause) {
				if err := call(f.ctx, transport); err != nil && f.ctx.Err() == nil {
					f.t.Errorf("after %v: %v", time.Since(f.began), err)
					return
				}
			}
		})
	}
}

func call(ctx context.Context, transport http.RoundTripper) error {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.test/", nil)
	if err != nil {
		return err
	}
	resp, err := transport.RoundTrip(req)
	if err != nil {
		return err
	}
	return resp.Body.Close()
}

// sent counts the calls in a window that starts from after the fleet began.
func (f *fleet) sent(from, length time.Duration) (n int64) {
	for _, c := range f.api.Calls() {
		if at := c.Time.Sub(f.began); at >= from && at < from+length {
			n++
		}
	}
	return n
}

// peak returns the most calls in any window of the given length.
func (f *fleet) peak(length time.Duration) (most int64) {
	calls, first := f.api.Calls(), 0
	for i, c := range calls {
		for c.Time.Sub(calls[first].Time) >= length {
			first++
		}
		most = max(most, int64(i-first+1))
	}
	return most
}
