// Proxy puts weir under an [httputil.ReverseProxy], so that clients in any
// language share one quota, and turns weir's refusals into replies that tell
// them when to come back.
package main

import (
	"errors"
	"fmt"
	"log"
	"math"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strconv"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
)

func newProxy(upstream *url.URL, transport *weir.Transport) *httputil.ReverseProxy {
	return &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(upstream) },
		Transport:    transport,
		ErrorHandler: explain,
	}
}

// explain answers a request that got no response. A 429 or 503 tells the client
// that nothing was applied, so only weir's refusals may become one: anything
// else, [weir.ErrOutcomeUnknown] above all, is a 502.
func explain(w http.ResponseWriter, _ *http.Request, err error) {
	status := http.StatusBadGateway
	switch {
	case errors.Is(err, weir.ErrWaitTooLong), errors.Is(err, weir.ErrQueueFull):
		status = http.StatusTooManyRequests
	case errors.Is(err, weir.ErrCircuitOpen), errors.Is(err, weir.ErrStoreUnavailable), errors.Is(err, weir.ErrClosed):
		status = http.StatusServiceUnavailable
	}
	if refusal, ok := errors.AsType[*weir.Error](err); ok && status != http.StatusBadGateway {
		seconds := int(math.Ceil(refusal.RetryAfter.Seconds()))
		w.Header().Set("Retry-After", strconv.Itoa(max(seconds, 1)))
	}
	http.Error(w, http.StatusText(status), status)
}

func main() {
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	upstream := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "hello")
	}))
	defer upstream.Close()
	target, err := url.Parse(upstream.URL)
	if err != nil {
		return err
	}

	transport, err := weir.New(weir.Config{
		Limits:  []quota.Limit{{Count: 2, Period: time.Minute, Burst: 2}},
		MaxWait: 5 * time.Second, // a longer wait is the client's to make
	})
	if err != nil {
		return err
	}
	defer transport.Close()
	proxy := httptest.NewServer(newProxy(target, transport))
	defer proxy.Close()

	for range 3 {
		resp, err := proxy.Client().Get(proxy.URL)
		if err != nil {
			return err
		}
		resp.Body.Close()
		fmt.Printf("%s, Retry-After: %q\n", resp.Status, resp.Header.Get("Retry-After"))
	}
	return nil
}
