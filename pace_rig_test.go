package weir_test

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/internal/storetest"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

// paceTrip is how long an exchange with the shared store takes.
const paceTrip = 600 * time.Microsecond

// A paceRig runs replicas against one server on virtual time, and records what
// leaves them. A call is named by its target, "/path?account".
type paceRig struct {
	*testing.T
	store quota.Store // nil: each replica counts alone
	start time.Time
	// serve answers the calls. It starts as an instant 200.
	serve func(*http.Request) (*http.Response, error)

	ctx     context.Context // ends when the callers must stop
	cancel  context.CancelFunc
	callers sync.WaitGroup

	mu       sync.Mutex
	replicas []*weir.Transport
	sent     []paceSend
}

type paceSend struct {
	at      time.Duration
	replica int
	target  string
}

// paceAlone runs f with no shared store.
func paceAlone(t *testing.T, f func(*paceRig)) {
	synctest.Test(t, func(t *testing.T) {
		r := &paceRig{T: t, start: time.Now()}
		r.serve = func(*http.Request) (*http.Response, error) { return paceReply(http.StatusOK), nil }
		r.ctx, r.cancel = context.WithCancel(t.Context())
		defer func() {
			r.stop()
			for _, tr := range r.replicas {
				tr.Close()
			}
		}()
		f(r)
	})
}

// paceShared runs f with a store that the replicas share.
func paceShared(t *testing.T, f func(*paceRig)) {
	paceAlone(t, func(r *paceRig) {
		r.store = &storetest.Shared{Latency: paceTrip / 2}
		f(r)
	})
}

// paceBoth runs f without a shared store, and with one.
func paceBoth(t *testing.T, f func(*paceRig)) {
	t.Run("alone", func(t *testing.T) { paceAlone(t, f) })
	t.Run("shared", func(t *testing.T) { paceShared(t, f) })
}

func paceReply(status int, header ...string) *http.Response {
	resp := &http.Response{StatusCode: status, Header: make(http.Header), Body: http.NoBody}
	for pair := range slices.Chunk(header, 2) {
		resp.Header.Set(pair[0], pair[1])
	}
	return resp
}

type paceBase func(*http.Request) (*http.Response, error)

func (f paceBase) RoundTrip(req *http.Request) (*http.Response, error) { return f(req) }

func paceByAccount(req *http.Request) string { return req.URL.RawQuery }

func (r *paceRig) limits(texts ...string) []quota.Limit {
	r.Helper()
	limits := make([]quota.Limit, len(texts))
	for i, text := range texts {
		if err := limits[i].UnmarshalText([]byte(text)); err != nil {
			r.Fatal(err)
		}
	}
	return limits
}

// api makes a fake API the server.
func (r *paceRig) api(cfg weirtest.Config) *weirtest.API {
	r.Helper()
	cfg.LogSize = -1
	api, err := weirtest.New(cfg)
	if err != nil {
		r.Fatal(err)
	}
	r.serve = api.RoundTrip
	return api
}

// replica starts a Transport with the given limits. Its calls go to cfg.Base if
// that is set, and otherwise to the server.
func (r *paceRig) replica(cfg weir.Config, limits ...string) *weir.Transport {
	r.Helper()
	id, base := len(r.replicas), cfg.Base
	cfg.Limits, cfg.Store = r.limits(limits...), r.store
	cfg.Base = paceBase(func(req *http.Request) (*http.Response, error) {
		r.mu.Lock()
		r.sent = append(r.sent, paceSend{r.now(), id, req.URL.RequestURI()})
		r.mu.Unlock()
		if base != nil {
			return base.RoundTrip(req)
		}
		return r.serve(req)
	})
	tr, err := weir.New(cfg)
	if err != nil {
		r.Fatal(err)
	}
	r.replicas = append(r.replicas, tr)
	return tr
}

// fleet returns n replicas. Without a shared store they are one and the same.
func (r *paceRig) fleet(n int, cfg weir.Config, limits ...string) []*weir.Transport {
	r.Helper()
	if r.store == nil {
		return slices.Repeat([]*weir.Transport{r.replica(cfg, limits...)}, n)
	}
	fleet := make([]*weir.Transport, n)
	for i := range fleet {
		fleet[i] = r.replica(cfg, limits...)
	}
	return fleet
}

func (r *paceRig) now() time.Duration { return time.Since(r.start) }

func (r *paceRig) exchanges() int { return int(r.store.(*storetest.Shared).Exchanges.Load()) }

// open makes a call, and leaves its response open.
func (r *paceRig) open(ctx context.Context, tr *weir.Transport, target string) (*http.Response, error) {
	u := &url.URL{Scheme: "http", Host: "api.test"}
	u.Path, u.RawQuery, _ = strings.Cut(target, "?")
	return tr.RoundTrip((&http.Request{Method: http.MethodGet, URL: u}).WithContext(ctx))
}

// call makes a call, and returns how long it took. Any reply but 200 is an error.
func (r *paceRig) call(ctx context.Context, tr *weir.Transport, target string) (time.Duration, error) {
	start := time.Now()
	resp, err := r.open(ctx, tr, target)
	if err == nil {
		if resp.Body.Close(); resp.StatusCode != http.StatusOK {
			err = errors.New(http.StatusText(resp.StatusCode))
		}
	}
	return time.Since(start), err
}

// succeeds makes a call that must succeed within the given time.
func (r *paceRig) succeeds(ctx context.Context, tr *weir.Transport, target string, within time.Duration) {
	r.Helper()
	if took, err := r.call(ctx, tr, target); err != nil || took > within {
		r.Errorf("%s took %v with error %v; want success within %v", target, took, err, within)
	}
}

// refused makes a call that must fail without waiting for more than the store.
func (r *paceRig) refused(ctx context.Context, tr *weir.Transport, target string, want error) (retryAfter time.Duration) {
	r.Helper()
	took, err := r.call(ctx, tr, target)
	e, _ := errors.AsType[*weir.Error](err)
	if !errors.Is(err, want) || e.Sent || took > 2*paceTrip {
		r.Fatalf("%s took %v with error %v; want %q at once, unsent", target, took, err, want)
	}
	return e.RetryAfter
}

// launch starts n calls in order. Their errors arrive on the channel.
func (r *paceRig) launch(ctx context.Context, tr *weir.Transport, target string, n int) <-chan error {
	errs := make(chan error, n)
	for range n {
		r.callers.Go(func() {
			_, err := r.call(ctx, tr, target)
			errs <- err
		})
		synctest.Wait()
	}
	return errs
}

// busy starts n callers that call again as soon as they are answered.
func (r *paceRig) busy(ctx context.Context, tr *weir.Transport, target string, n int) {
	for range n {
		r.callers.Go(func() {
			for ctx.Err() == nil {
				if _, err := r.call(ctx, tr, target); err != nil && ctx.Err() == nil {
					r.Errorf("%s at %v: %v", target, r.now(), err)
					return
				}
			}
		})
	}
}

// within returns a context that ends after d.
func (r *paceRig) within(d time.Duration) context.Context {
	ctx, cancel := context.WithTimeout(r.ctx, d)
	r.Cleanup(cancel)
	return ctx
}

// stop ends all calls.
func (r *paceRig) stop() {
	r.cancel()
	r.callers.Wait()
}

// paceLog is the calls that left, in order.
type paceLog []paceSend

func (r *paceRig) log() paceLog {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.sent)
}

func (l paceLog) where(keep func(paceSend) bool) paceLog {
	return slices.DeleteFunc(slices.Clone(l), func(s paceSend) bool { return !keep(s) })
}

func (l paceLog) to(prefix string) paceLog {
	return l.where(func(s paceSend) bool { return strings.HasPrefix(s.target, prefix) })
}

func (l paceLog) from(replica int) paceLog {
	return l.where(func(s paceSend) bool { return s.replica == replica })
}

// during returns the calls from one instant up to, but not at, another.
func (l paceLog) during(from, to time.Duration) paceLog {
	return l.where(func(s paceSend) bool { return from <= s.at && s.at < to })
}

// peak returns the most calls in any span of the given length.
func (l paceLog) peak(span time.Duration) (most int) {
	first := 0
	for i, s := range l {
		for s.at-l[first].at >= span {
			first++
		}
		most = max(most, i+1-first)
	}
	return most
}

// between checks that a figure lies in a range.
func (r *paceRig) between(what string, got int, least, most float64) {
	r.Helper()
	r.Logf("%s: %d", what, got)
	if float64(got) < least || float64(got) > most {
		r.Errorf("%s: got %d, want %.6g to %.6g", what, got, least, most)
	}
}
