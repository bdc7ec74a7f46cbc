package weir

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"slices"
	"sync"
	"time"

	"github.com/weir/weir/shaper"
)

// Bounds on reading a response that the caller has not asked for.
const (
	peekLimit     = 4 << 10
	storeLimit    = 64 << 10
	readAheadTime = 250 * time.Millisecond
)

// peek returns the start of resp's body, and leaves the body whole.
func peek(ctx context.Context, resp *http.Response) []byte {
	if resp.Body == http.NoBody {
		return nil
	}
	prefix, _ := readAhead(ctx, resp, peekLimit)
	return prefix
}

// store moves a small body into memory and reports whether it did, which frees
// the connection and any concurrency slot. Either way the body stays whole.
func store(ctx context.Context, resp *http.Response) bool {
	if resp.Body == http.NoBody {
		return true
	}
	if resp.ContentLength > storeLimit {
		return false
	}
	_, ended := readAhead(ctx, resp, storeLimit+1)
	if ended {
		resp.Body.Close() // what was read ahead stays readable
		resp.Body = io.NopCloser(resp.Body)
	}
	return ended
}

// readAhead reads up to limit bytes of resp's body, for a bounded time, and
// puts in its place a body that starts over.
func readAhead(ctx context.Context, resp *http.Response, limit int) (prefix []byte, ended bool) {
	b := &aheadBody{src: resp.Body, idle: make(chan struct{})}
	resp.Body = b
	go b.fill(limit) // a Read cannot be given a deadline, only left behind

	timer := time.NewTimer(readAheadTime)
	defer timer.Stop()
	select {
	case <-b.idle:
	case <-timer.C:
	case <-ctx.Done():
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.stop = true
	return slices.Clip(b.buf), b.err != nil
}

// An aheadBody is a response body whose start has been read into memory.
type aheadBody struct {
	src  io.ReadCloser
	idle chan struct{} // closed when fill has made its last Read

	mu   sync.Mutex
	buf  []byte // read from src, and not yet by the caller
	err  error  // what follows buf; nil if src has more
	stop bool
}

func (b *aheadBody) fill(limit int) {
	defer close(b.idle)
	const maxEmptyReads = 100
	chunk := make([]byte, min(limit, 1<<10))
	for empty := 0; limit > 0 && empty < maxEmptyReads; {
		n, err := b.src.Read(chunk[:min(len(chunk), limit)])
		if limit -= n; n == 0 {
			empty++
		}
		b.mu.Lock()
		b.buf, b.err = append(b.buf, chunk[:n]...), err
		stop := b.stop
		b.mu.Unlock()
		if stop || err != nil {
			return
		}
	}
}

func (b *aheadBody) Read(p []byte) (int, error) {
	if n, err := b.buffered(p); n > 0 || err != nil || len(p) == 0 {
		return n, err
	}
	<-b.idle
	if n, err := b.buffered(p); n > 0 || err != nil {
		return n, err
	}
	return b.src.Read(p)
}

func (b *aheadBody) buffered(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if len(b.buf) == 0 {
		return 0, b.err
	}
	n := copy(p, b.buf)
	b.buf = b.buf[n:]
	return n, nil
}

// Close also interrupts a Read that fill has left under way.
func (b *aheadBody) Close() error { return b.src.Close() }

// holdings are what an attempt keeps for as long as its response is in use.
type holdings struct {
	once   sync.Once
	cancel context.CancelFunc // may be nil
	permit shaper.Permit
}

func (h *holdings) free() {
	h.once.Do(func() {
		if h.cancel != nil {
			h.cancel()
		}
		if h.permit.Leased() {
			h.permit.Release()
		}
	})
}

// guard returns resp's body, made to free h when it is closed or read to its
// end, or when ctx ends.
func (h *holdings) guard(ctx context.Context, resp *http.Response) io.ReadCloser {
	b := &guardedBody{src: resp.Body, holdings: h}
	if h.permit.Leased() && ctx.Done() != nil {
		b.unwatch = context.AfterFunc(ctx, h.free)
	}
	if w, ok := resp.Body.(io.Writer); ok && resp.StatusCode == http.StatusSwitchingProtocols {
		return &upgradedBody{guardedBody: b, Writer: w}
	}
	return b
}

type guardedBody struct {
	src      io.ReadCloser
	holdings *holdings
	unwatch  func() bool // may be nil
}

func (b *guardedBody) Read(p []byte) (int, error) {
	n, err := b.src.Read(p)
	if err != nil {
		b.finish()
	}
	return n, err
}

func (b *guardedBody) Close() error {
	defer b.finish()
	return b.src.Close()
}

func (b *guardedBody) finish() {
	if b.unwatch != nil {
		b.unwatch()
	}
	b.holdings.free()
}

// An upgradedBody keeps the methods that net/http gives the body of a 101, and
// that httputil.ReverseProxy looks for.
type upgradedBody struct {
	*guardedBody
	io.Writer
}

func (b *upgradedBody) CloseWrite() error {
	if conn, ok := b.src.(interface{ CloseWrite() error }); ok {
		return conn.CloseWrite()
	}
	return fmt.Errorf("CloseWrite: %w", http.ErrNotSupported)
}
