// Package redisquota lets any number of replicas share their quotas through
// Redis, so that a downstream sees them as one client.
//
// Replicas draw their turns from one timeline per key, on Redis's clock, and
// share what they learn: holds, stated budgets, the pace and the breaker.
// Requests themselves never reach Redis. It may be a single node, a Sentinel
// set or a Cluster. While it is down, [Config.Outage] applies.
package redisquota

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"reflect"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/store"
)

// Config configures a [Store]. Its zero value works.
type Config struct {
	_ [0]func() // not comparable, so that fields of any type can be added

	// Prefix starts the name of everything kept in Redis. Replicas share a
	// quota only if they share a prefix. It may not hold braces. Empty: "weir".
	Prefix string

	// Timeout is how long Redis has to answer before it counts as down,
	// whatever the client's own timeouts and retries. Zero: 100 ms.
	Timeout time.Duration

	// Outage says what calls do while Redis is down. Zero: [KeepShare].
	Outage Outage

	// Replicas is the expected size of the fleet. Under [KeepShare], a replica
	// that does not know its part of a key's traffic takes one part in this
	// many, or in as many as it last saw if that is more. Zero: 4.
	Replicas int
}

const (
	defaultTimeout  = 100 * time.Millisecond
	defaultReplicas = 4
	// turnsPerCPU keeps the exchanges under way within a client's default pool.
	turnsPerCPU = 8
	// firstTimeouts is how many timeouts a key's first exchange may last while
	// Redis shows signs of life.
	firstTimeouts = 5
)

var errClosed = fmt.Errorf("redisquota: store is closed: %w", net.ErrClosed)

// A Store counts in Redis. Put it in weir's Config; several Transports may use
// one. It is safe for concurrent use.
type Store struct {
	client redis.UniversalClient
	cfg    Config
	layout fleet.Layout

	ctx      context.Context // ends at Close
	cancel   context.CancelFunc
	running  sync.WaitGroup
	failures chan string // the key whose exchange began an outage

	turns   chan struct{} // holds a value for each exchange under way
	answers atomic.Uint64 // counts Redis's signs of life

	mu       sync.Mutex
	down     error // why Redis counts as down, or nil
	mirrors  map[mirrorID]*mirror
	watchers []*func(store.Notice) // replaced, never changed
}

// New returns a Store that uses client. It does not wait for Redis, and
// succeeds while Redis is down. Call [Store.Close] when done with it.
func New(client redis.UniversalClient, cfg Config) (*Store, error) {
	layout, err := fleet.NewLayout(cfg.Prefix)
	switch v := reflect.ValueOf(client); {
	case client == nil || v.Kind() == reflect.Pointer && v.IsNil():
		return nil, errors.New("redisquota: the Redis client is nil")
	case v.Type() == reflect.TypeFor[*redis.Ring]():
		return nil, errors.New("redisquota: a Ring's shards share no messages; use a single node, Sentinel or Cluster")
	case err != nil:
		return nil, fmt.Errorf("redisquota: Config.Prefix: %w", err)
	case cfg.Timeout < 0:
		return nil, fmt.Errorf("redisquota: Config.Timeout: %v is negative", cfg.Timeout)
	case cfg.Replicas < 0:
		return nil, fmt.Errorf("redisquota: Config.Replicas: %d is negative", cfg.Replicas)
	case cfg.Outage > FailClosed:
		return nil, fmt.Errorf("redisquota: Config.Outage: %d is not KeepShare, FailOpen or FailClosed", cfg.Outage)
	}
	cfg.Timeout = cmp.Or(cfg.Timeout, defaultTimeout)
	cfg.Replicas = cmp.Or(cfg.Replicas, defaultReplicas)

	s := &Store{
		client: client, cfg: cfg, layout: layout,
		failures: make(chan string, 1),
		turns:    make(chan struct{}, turnsPerCPU*runtime.GOMAXPROCS(0)),
		mirrors:  make(map[mirrorID]*mirror),
	}
	s.ctx, s.cancel = context.WithCancel(context.Background())
	s.running.Go(s.listen)
	s.running.Go(s.supervise)
	return s, nil
}

// Close ends the Store's subscription and background work; close the
// Transports that use it first. The client stays open. A command that a hung
// Redis has not answered ends with the client's own timeout.
func (s *Store) Close() error {
	s.cancel()
	stopped := make(chan struct{})
	go func() {
		s.running.Wait()
		close(stopped)
	}()
	select {
	case <-stopped:
	case <-time.After(s.cfg.Timeout):
	}
	return nil
}

// Backend implements quota.Store. It is for weir alone.
func (s *Store) Backend() store.Backend { return backend{s} }

// backend keeps the internal protocol out of Store's methods.
type backend struct{ *Store }

// Exchange implements [store.Backend].
func (b backend) Exchange(ctx context.Context, x *store.Exchange) error {
	if b.ctx.Err() != nil {
		return errClosed
	}
	// With many keys at once, waiting behind one another must not count against
	// Redis. If it hangs, the first to time out frees all the rest.
	b.turns <- struct{}{}
	defer func() { <-b.turns }()

	m, down := b.mirror(x)
	if down == nil {
		keys, args, err := b.encode(x, m)
		if err != nil {
			return err
		}
		// A first exchange may have to connect and load the script, and giving up
		// on it means guessing a share of limits that others may have spent.
		timeouts := 1
		if m.unanswered() {
			timeouts = firstTimeouts
		}
		reply, err := b.run(ctx, b.cfg.Timeout, timeouts, exchangeScript, keys, args...)
		if err == nil {
			err = decode(reply, x, m)
		}
		if err == nil || ctx.Err() != nil {
			return err
		}
		down = b.fail(x.Key, err)
	}
	switch b.cfg.Outage {
	case FailClosed:
		return down
	case FailOpen:
		m.drawFreely(x)
	case KeepShare:
		m.drawShare(x, b.cfg.Replicas)
	}
	x.Degraded, x.Cause = true, down
	return nil
}

// sleep reports whether d passed before the Store was closed.
func (s *Store) sleep(d time.Duration) bool {
	select {
	case <-time.After(d):
		return true
	case <-s.ctx.Done():
		return false
	}
}
