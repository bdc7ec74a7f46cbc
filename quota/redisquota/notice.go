package redisquota

import (
	"context"
	"errors"
	"os"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir/internal/fleet"
	"github.com/weir/weir/internal/store"
)

const (
	// quiet is how long a subscription may be silent before it is pinged, and
	// then before it is given up.
	quiet = 3 * time.Second
	// resubscribeAfter is the pause between subscriptions.
	resubscribeAfter = 500 * time.Millisecond
)

// Watch implements [store.Backend].
func (b backend) Watch(f func(store.Notice)) (stop func()) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.watchers = append(slices.Clip(b.watchers), &f)
	return func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.watchers = slices.DeleteFunc(slices.Clone(b.watchers), func(w *func(store.Notice)) bool { return w == &f })
	}
}

func (s *Store) notify(n store.Notice) {
	s.mu.Lock()
	watchers := s.watchers
	s.mu.Unlock()
	for _, f := range watchers {
		(*f)(n)
	}
}

// listen keeps a subscription until the Store is closed. The client's own
// PubSub.Channel would wait on a hung connection for as long as writes succeed.
func (s *Store) listen() {
	for open := true; open; open = s.sleep(resubscribeAfter) {
		sub := s.client.Subscribe(s.ctx)
		if sub.Subscribe(s.ctx, s.layout.Channel()) == nil {
			s.relay(sub)
		}
		sub.Close()
	}
}

// relay passes on notices until sub fails.
func (s *Store) relay(sub *redis.PubSub) {
	defer context.AfterFunc(s.ctx, func() { sub.Close() })()
	for pinged := false; ; {
		received, err := sub.ReceiveTimeout(s.ctx, quiet)
		if err != nil && (pinged || !errors.Is(err, os.ErrDeadlineExceeded) || sub.Ping(s.ctx) != nil) {
			return
		}
		pinged = err != nil
		switch received := received.(type) {
		case *redis.Subscription:
			s.answers.Add(1)
			s.notify(store.Notice{}) // whatever was published before is lost
		case *redis.Message:
			if n, ok := fleet.ParseNotice(received.Payload); ok {
				s.notify(n)
			}
		}
	}
}
