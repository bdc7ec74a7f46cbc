package sdk

import (
	"errors"
	"fmt"
	"io"
	"math"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/retry"
)

func proxyError(w http.ResponseWriter, _ *http.Request, err error) {
	status := http.StatusBadGateway
	switch {
	case errors.Is(err, weir.ErrQueueFull), errors.Is(err, weir.ErrWaitTooLong):
		status = http.StatusTooManyRequests
	case errors.Is(err, weir.ErrCircuitOpen), errors.Is(err, weir.ErrStoreUnavailable), errors.Is(err, weir.ErrClosed):
		status = http.StatusServiceUnavailable
	}
	if e, ok := errors.AsType[*weir.Error](err); ok && status != http.StatusBadGateway {
		w.Header().Set("Retry-After", fmt.Sprint(max(1, math.Ceil(e.RetryAfter.Seconds()))))
	}
	http.Error(w, http.StatusText(status), status)
}

// throughProxy returns a client of a proxy that reaches upstream through weir.
func throughProxy(t *testing.T, cfg weir.Config, upstream http.Handler) *http.Client {
	cfg.Base = serve(t, upstream)
	return &http.Client{Transport: serve(t, &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(&url.URL{Scheme: "http", Host: "upstream.test"}) },
		Transport:    newTransport(t, cfg),
		ErrorHandler: proxyError,
	})}
}

func post(t *testing.T, client *http.Client, body string) (*http.Response, string) {
	t.Helper()
	resp, err := client.Post("http://proxy.test/", "text/plain", strings.NewReader(body))
	check(t, err)
	defer resp.Body.Close()
	got, err := io.ReadAll(resp.Body)
	check(t, err)
	return resp, string(got)
}

func TestProxySendsAnInboundBodyAgainAfterA429(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		api := spent(t, echo)
		body := strings.Repeat("0123456789", 10_000)
		if resp, got := post(t, throughProxy(t, weir.Config{}, api), body); got != body || api.Tally().Refused != 1 {
			t.Errorf("got %s with %d of %d bytes, after %+v", resp.Status, len(got), len(body), api.Tally())
		}
	})
}

func TestProxyTurnsErrorsIntoStatuses(t *testing.T) {
	for _, tc := range []struct {
		name       string
		cfg        weir.Config
		upstream   http.HandlerFunc
		status     int
		retryAfter string
	}{
		{
			"no room", weir.Config{Limits: []quota.Limit{quota.PerMinute(2)}, MaxWait: time.Second},
			echo, http.StatusTooManyRequests, "30",
		},
		{
			"open circuit", weir.Config{Breaker: weir.Breaker{MinCalls: 1}, Retry: retry.Policy{MaxAttempts: 1}},
			func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) },
			http.StatusServiceUnavailable, "5",
		},
		{
			"unknown outcome", weir.Config{},
			func(http.ResponseWriter, *http.Request) { panic(http.ErrAbortHandler) }, http.StatusBadGateway, "",
		},
	} {
		t.Run(tc.name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				client := throughProxy(t, tc.cfg, tc.upstream)
				post(t, client, "first")
				time.Sleep(500 * time.Millisecond)
				resp, _ := post(t, client, "second")
				if got := resp.Header.Get("Retry-After"); resp.StatusCode != tc.status || got != tc.retryAfter {
					t.Errorf("got %s with Retry-After %q; want %d with %q", resp.Status, got, tc.status, tc.retryAfter)
				}
			})
		})
	}
}

func TestProxyCarriesAnUpgrade(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		client := throughProxy(t, weir.Config{Limits: []quota.Limit{{Count: 1, Algorithm: quota.Concurrent}}},
			http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
				conn, _, err := http.NewResponseController(w).Hijack()
				if err != nil {
					t.Error(err)
					return
				}
				defer conn.Close()
				fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: echo\r\n\r\n")
				_, _ = io.CopyN(conn, conn, 4)
			}))
		// The second needs the slot that the first held.
		for range 2 {
			req, err := http.NewRequest(http.MethodGet, "http://proxy.test/", nil)
			check(t, err)
			req.Header = http.Header{"Connection": {"Upgrade"}, "Upgrade": {"echo"}}
			resp, err := client.Do(req)
			check(t, err)
			conn, ok := resp.Body.(io.ReadWriteCloser)
			if !ok {
				t.Fatalf("got %s; want an upgrade", resp.Status)
			}
			fmt.Fprint(conn, "ping")
			got := make([]byte, 4)
			if _, err := io.ReadFull(conn, got); string(got) != "ping" {
				t.Errorf("got %q: %v", got, err)
			}
			conn.Close()
		}
	})
}
