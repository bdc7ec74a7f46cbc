package redistest

import (
	"context"
	"errors"
	"net"
	"sync"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// Virtual is a miniredis that is reached without sockets, so that it, its clock
// and its expiries run on the time of a testing/synctest bubble.
type Virtual struct {
	tb testing.TB

	mu     sync.Mutex
	mini   *miniredis.Miniredis // nil while it is dead
	thawed chan struct{}        // nil unless it is frozen
	lose   int
}

// StartVirtual starts a Virtual. Call it inside the bubble.
func StartVirtual(tb testing.TB) *Virtual {
	v := &Virtual{tb: tb}
	v.Restart()
	tb.Cleanup(func() {
		v.Kill()
		// Time stops when the test returns, and go-redis may be between dials.
		time.Sleep(10 * time.Second)
	})
	return v
}

// Client returns a new client with default options, closed when the test ends.
func (v *Virtual) Client() *redis.Client {
	return closing(v.tb, redis.NewClient(&redis.Options{Addr: net.JoinHostPort(host, "0"), Dialer: v.dial}))
}

// Mini returns the server as it is now, or nil if it is dead.
func (v *Virtual) Mini() *miniredis.Miniredis {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.mini
}

// Kill closes every connection, and refuses new ones.
func (v *Virtual) Kill() {
	v.mu.Lock()
	m := v.mini
	v.mini = nil
	v.mu.Unlock()
	v.Thaw()
	if m != nil {
		m.Close()
	}
}

// Restart kills the server if it is alive, and starts it empty.
func (v *Virtual) Restart() {
	v.Kill()
	v.mu.Lock()
	defer v.mu.Unlock()
	v.mini = miniredis.NewMiniRedis()
	v.mini.ClockTTL(true)
}

// Flush empties the server.
func (v *Virtual) Flush() { v.Mini().FlushAll() }

// Freeze holds up all traffic, and leaves connections open.
func (v *Virtual) Freeze() {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.thawed == nil {
		v.thawed = make(chan struct{})
	}
}

// Thaw delivers what Freeze held up.
func (v *Virtual) Thaw() {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.thawed != nil {
		close(v.thawed)
		v.thawed = nil
	}
}

// LoseReply drops the next thing that the server sends, and its connection.
func (v *Virtual) LoseReply() {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.lose++
}

func (v *Virtual) dial(context.Context, string, string) (net.Conn, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	if v.mini == nil {
		return nil, &net.OpError{Op: "dial", Net: "pipe", Err: errors.New("connection refused")}
	}
	server, err := v.mini.Dial()
	if err != nil {
		return nil, err
	}
	client, near := net.Pipe()
	go v.carry(server, near, false)
	go v.carry(near, server, true)
	return client, nil
}

// carry copies from src to dst, applying the faults in force. Like a socket and
// unlike a pipe, it buffers, so that a writer does not block with a lock held.
func (v *Virtual) carry(dst, src net.Conn, replies bool) {
	chunks := make(chan []byte, 1024)
	defer close(chunks)
	go func() {
		defer dst.Close()
		for chunk := range chunks {
			if !v.pass(replies) {
				src.Close()
				return
			}
			_, _ = dst.Write(chunk) // if dst has closed, its own carry closes src
		}
	}()
	for buf := make([]byte, 32<<10); ; {
		n, err := src.Read(buf)
		if err != nil {
			return
		}
		chunks <- append([]byte(nil), buf[:n]...)
	}
}

// pass waits out a freeze, and reports whether a chunk gets through.
func (v *Virtual) pass(reply bool) bool {
	v.mu.Lock()
	thawed, lost := v.thawed, reply && v.lose > 0
	if lost {
		v.lose--
	}
	v.mu.Unlock()
	if thawed != nil {
		<-thawed
	}
	return !lost
}
