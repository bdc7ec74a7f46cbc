package faultsim_test

import (
	"bytes"
	"context"
	"net"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"
	"github.com/redis/go-redis/v9/maintnotifications"

	"github.com/weir/weir/quota"
	"github.com/weir/weir/quota/redisquota"
)

func TestMain(m *testing.M) {
	logging.Disable() // or go-redis reports every fault that we cause
	m.Run()
}

// startRedis returns a server with no socket, which virtual time cannot wait on.
func startRedis(t *testing.T) *miniredis.Miniredis {
	m := miniredis.RunT(t)
	m.Server().Close()
	m.ClockTTL(true)
	return m
}

func (s *faultyStore) connectRedis(r *replica) (quota.Store, func()) {
	var dials atomic.Uint64
	rdb := redis.NewClient(&redis.Options{
		Addr: "127.0.0.1:0", // never dialled
		// That handshake holds a mutex while it waits, which stops virtual time.
		MaintNotificationsConfig: &maintnotifications.Config{Mode: maintnotifications.ModeDisabled},
		Dialer: func(context.Context, string, string) (net.Conn, error) {
			if s.down.Load() > 0 || r.alive.Err() != nil {
				return nil, syscall.ECONNREFUSED
			}
			return s.dial(r, newDice(s.w.seed, uint64(r.id)<<16+dials.Add(1))), nil
		},
	})
	store, err := redisquota.New(rdb, redisquota.Config{Timeout: storeTimeout, Outage: s.w.outage, Replicas: s.w.replicas})
	if err != nil {
		panic(err)
	}
	return store, func() {
		store.Close()
		rdb.Close()
	}
}

// dial returns a connection to Redis along which the store's faults strike.
func (s *faultyStore) dial(r *replica, d dice) net.Conn {
	client, near := net.Pipe()
	far, server := net.Pipe()
	s.redis.Server().ServeConn(server)
	cut := func() bool { return s.down.Load() > 0 || r.alive.Err() != nil }

	go s.carry(near, far, func(command []byte) ([]byte, bool) {
		for s.frozen.Load() > 0 {
			time.Sleep(10 * ms)
		}
		s.redis.SetTime(s.now())
		return command, !cut()
	})
	go s.carry(far, near, func(reply []byte) ([]byte, bool) {
		if s.losingNotices.Load() > 0 && bytes.Contains(reply, []byte("\r\nmessage\r\n")) {
			return nil, true
		}
		return reply, !cut() && (s.losingReplies.Load() == 0 || !d.chance(0.3))
	})
	return client
}

// carry delays each write by the store's latency and passes it through filter,
// which may break the connection. As with a socket, the writer does not wait.
func (s *faultyStore) carry(from, to net.Conn, filter func([]byte) (_ []byte, ok bool)) {
	type packet struct {
		data []byte
		due  time.Time
	}
	packets := make(chan packet, 1024)
	go func() {
		defer close(packets)
		buf := make([]byte, 32<<10)
		for {
			n, err := from.Read(buf)
			if err != nil {
				return
			}
			packets <- packet{bytes.Clone(buf[:n]), time.Now().Add(s.w.storeLatency)}
		}
	}()
	defer from.Close()
	defer to.Close()
	for p := range packets {
		time.Sleep(time.Until(p.due))
		data, ok := filter(p.data)
		if !ok {
			return
		}
		if len(data) > 0 {
			if _, err := to.Write(data); err != nil {
				return
			}
		}
	}
}
