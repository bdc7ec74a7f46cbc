package redisquota

import (
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v4"
	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/store"
)

const (
	firstProbe = 10 * time.Millisecond
	lastProbe  = 200 * time.Millisecond
	// patience is what a probe allows for making a new connection.
	patience = time.Second
	// maxSettle is long enough for every replica to find that Redis is back:
	// a client whose dials have failed tries again only once a second.
	maxSettle = 1500 * time.Millisecond
)

// fail begins an outage unless one is under way, and returns its cause.
func (s *Store) fail(key string, err error) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.down == nil {
		s.down = fmt.Errorf("redisquota: %w", err)
		s.failures <- key // it is empty whenever down is nil
	}
	return s.down
}

// supervise sees each outage to its end, and tidies up between them.
func (s *Store) supervise() {
	sweep := time.NewTicker(sweepEvery)
	defer sweep.Stop()
	for {
		select {
		case <-s.ctx.Done():
			return
		case now := <-sweep.C:
			s.dropIdleMirrors(now)
		case key := <-s.failures:
			s.notify(store.Notice{})
			if !s.awaitRedis(key, sweep.C) {
				return
			}
			s.mu.Lock()
			s.down = nil
			s.mu.Unlock()
			s.notify(store.Notice{})
		}
	}
}

// awaitRedis returns true when it is time to go back to Redis, or false if the
// Store is closed first.
func (s *Store) awaitRedis(key string, sweep <-chan time.Time) bool {
	began := time.Now()
	// No jitter: the closer together replicas probe, the closer they go back.
	delays := backoff.NewExponentialBackOff(backoff.WithRandomizationFactor(0),
		backoff.WithInitialInterval(firstProbe), backoff.WithMaxInterval(lastProbe), backoff.WithMaxElapsedTime(0))
	for s.sleep(delays.NextBackOff()) {
		if wait, err := s.probe(key, began); err == nil {
			return s.sleep(wait)
		}
		if cluster, ok := s.client.(*redis.ClusterClient); ok {
			cluster.ReloadState(s.ctx) // a hung master may have been replaced
		}
		select {
		case now := <-sweep:
			s.dropIdleMirrors(now)
		default:
		}
	}
	return false
}

// probe checks that the node which holds key runs scripts and takes writes, and
// returns how long to wait before using it. Replicas go back together, or the
// first would take the whole limit while the others still took their shares.
func (s *Store) probe(key string, began time.Time) (time.Duration, error) {
	node := []string{s.layout.Record(key) + fleet.RejoinSuffix}
	if _, err := s.run(s.ctx, max(patience, s.cfg.Timeout), 1, rejoinScript, node, 0); err != nil || s.cfg.Outage != KeepShare {
		return 0, err
	}
	settle := min(time.Since(began), maxSettle)
	reply, err := s.run(s.ctx, s.cfg.Timeout, 1, rejoinScript, []string{s.layout.Rejoin()}, settle.Milliseconds())
	wait, _ := reply.(int64)
	return min(time.Duration(wait)*time.Millisecond, maxSettle), err
}
