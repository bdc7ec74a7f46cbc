package main

import (
	"context"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/quota/redisquota"
)

// replicaCommand is the argument with which the soak starts this program.
const replicaCommand = "soak-replica"

const (
	replicaCallers = 16
	hotKeys        = 8
	quiesce        = 200 * time.Millisecond // for the work that outlives a call to end
	keyEvery       = 250 * time.Millisecond // how often a key takes the place of the oldest hot one
)

// orders are the first thing that a replica reads.
type orders struct {
	Redis, API string
	Keys       int64 // how many there are before they come round again; zero: no end
}

// vitals are how a replica is, or several together.
type vitals struct {
	Calls, Failed int64
	Heap          float64
	Goroutines    int
}

func (v *vitals) add(w vitals) {
	*v = vitals{v.Calls + w.Calls, v.Failed + w.Failed, v.Heap + w.Heap, v.Goroutines + w.Goroutines}
}

// runReplica reads its orders as JSON, starts calling, and answers each later
// value with its vitals. It returns when the input ends, for the process to exit.
func runReplica(in io.Reader, out io.Writer) error {
	requests, replies := json.NewDecoder(in), json.NewEncoder(out)
	var o orders
	if err := requests.Decode(&o); err != nil {
		return fmt.Errorf("reading orders: %w", err)
	}
	store, err := redisquota.New(redis.NewClient(&redis.Options{Addr: o.Redis}), redisquota.Config{})
	if err != nil {
		return err
	}
	transport, err := weir.New(weir.Config{
		Base:   &http.Transport{MaxIdleConnsPerHost: replicaCallers},
		Limits: []quota.Limit{quota.PerSecond(20), {Count: 2000, Period: soakWindow}, {Count: 8, Algorithm: quota.Concurrent}},
		Key:    func(req *http.Request) string { return req.URL.Path },
		Store:  store,
	})
	if err != nil {
		return err
	}

	var calls, failed atomic.Int64
	var calling sync.RWMutex // held for writing to keep the callers still, and to replace ctx
	var ctx context.Context
	var interrupt context.CancelFunc
	renew := func() { ctx, interrupt = context.WithCancel(context.Background()) }
	renew()
	for range replicaCallers {
		go func() {
			for {
				calling.RLock()
				err := o.call(ctx, transport, calls.Add(1))
				calling.RUnlock()
				if err != nil {
					failed.Add(1)
					time.Sleep(keyEvery)
				}
			}
		}()
	}
	for requests.Decode(&struct{}{}) == nil {
		// Calls and connections come and go, and would hide a slow leak.
		interrupt()
		calling.Lock()
		renew()
		transport.CloseIdleConnections()
		time.Sleep(quiesce)
		heap, _ := memory()
		v := vitals{calls.Load(), failed.Load(), heap, runtime.NumGoroutine()}
		calling.Unlock()
		if err := replies.Encode(v); err != nil {
			return err
		}
	}
	return nil
}

// call makes the nth call, to one of the keys that all replicas now use.
func (o orders) call(ctx context.Context, transport http.RoundTripper, n int64) error {
	key := time.Now().UnixNano()/int64(keyEvery) + rand.Int64N(hotKeys)
	if o.Keys > 0 {
		key %= o.Keys
	}
	ctx, cancel := context.WithCancel(weir.WithTenant(ctx, strconv.FormatInt(n, 10)))
	defer cancel()
	if n%20 == 0 {
		defer time.AfterFunc(rand.N(200*time.Millisecond), cancel).Stop()
	}
	return call(transport, newGet(ctx, fmt.Sprintf("%s/%d", o.API, key)))
}
