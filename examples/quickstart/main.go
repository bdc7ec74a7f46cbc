// Quickstart sends the same burst of calls to a rate-limited API twice, with a
// plain client and through weir, and shows the replies side by side:
//
//	go run ./examples/quickstart
//
// With -url it sends GETs to an API of your own, through weir alone:
//
//	go run ./examples/quickstart -url http://localhost:8080/items -n 30 -limit 5/s
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/url"
	"os"
	"os/signal"
	"strings"
	"time"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/retry"
	"github.com/weir/weir/weirtest"
)

const (
	demoRate = 20     // calls a second that the embedded API allows
	maxCalls = 10_000 // as many as weir queues by default
)

type options struct {
	target *url.URL // nil: the embedded API
	calls  int
	limits []quota.Limit
}

func main() {
	opts, err := parseFlags(os.Args[1:])
	if err != nil {
		fmt.Fprintln(os.Stderr, "quickstart:", err)
		os.Exit(2)
	}
	if err := run(newScreen(os.Stdout), opts); err != nil {
		fmt.Fprintln(os.Stderr, "quickstart:", err)
		os.Exit(1)
	}
}

// parseFlags never quotes the URL or a stray argument, since either may hold a
// secret.
func parseFlags(args []string) (opts options, err error) {
	flags := flag.NewFlagSet("quickstart", flag.ExitOnError)
	target := flags.String("url", "", "send GETs to this `URL`, through weir alone, instead of the embedded API")
	limit := flags.String("limit", "", "the `limit` to tell weir, such as 5/s; with -url and no limit, weir learns it")
	flags.IntVar(&opts.calls, "n", 100, "how many `calls` to make")
	_ = flags.Parse(args) // exits on an error

	if flags.NArg() > 0 {
		return opts, errors.New("unexpected argument: give a URL with -url and a limit with -limit, quoted if it has spaces")
	}
	if opts.calls < 1 || opts.calls > maxCalls {
		return opts, fmt.Errorf("-n is %d: it must be from 1 to %d", opts.calls, maxCalls)
	}
	if *target != "" {
		u, err := url.Parse(strings.TrimSpace(*target))
		if err != nil || u.Hostname() == "" || (u.Scheme != "http" && u.Scheme != "https") {
			return opts, errors.New("-url must be a valid URL with a host, starting with http:// or https://")
		}
		opts.target = u
	}
	switch {
	case *limit != "":
		l, err := quota.Parse(*limit)
		if err != nil {
			return opts, fmt.Errorf("-limit: %w", err)
		}
		opts.limits = []quota.Limit{l}
	case opts.target == nil:
		opts.limits = []quota.Limit{quota.PerSecond(demoRate)}
	}
	return opts, nil
}

func run(s screen, opts options) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()

	paced := newTrial("weir, told nothing", http.DefaultTransport)
	if len(opts.limits) > 0 {
		paced.name = "weir, told " + opts.limits[0].String()
	}
	transport, err := weir.New(weir.Config{
		Base:   paced.client.Transport,
		Limits: opts.limits,
		Retry:  retry.Policy{AttemptTimeout: 30 * time.Second},
	})
	if err != nil {
		return err
	}
	defer transport.Close()
	paced.client.Transport = transport

	if opts.target != nil {
		paced.url = opts.target.String()
		s.title("%s, made within %v, to %q", count(opts.calls, "call"), burstLength, opts.target.Host)
		s.show(ctx, opts.calls, paced)
		if paced.succeeded == 0 {
			return errors.New("no call succeeded")
		}
		return nil
	}

	// Each client gets an API to itself, so that neither spends the other's quota.
	plain := newTrial("plain http.Client", http.DefaultTransport)
	for _, t := range []*trial{plain, paced} {
		api, err := newDemoAPI()
		if err != nil {
			return err
		}
		server := httptest.NewServer(api)
		defer server.Close()
		t.url = server.URL
	}
	s.title("%s, made within %v, to an API that allows %d a second", count(opts.calls, "call"), burstLength, demoRate)
	s.show(ctx, opts.calls, plain, paced)
	fmt.Fprint(s.w, "\n  Try your own API: go run ./examples/quickstart -url URL -n 30 -limit 5/s\n\n")
	return nil
}

func newDemoAPI() (*weirtest.API, error) {
	return weirtest.New(weirtest.Config{
		Rules:      []weirtest.Rule{{Limit: demoRate, Algorithm: weirtest.TokenBucket, Burst: 4}},
		MinLatency: 5 * time.Millisecond,
		MaxLatency: 15 * time.Millisecond,
	})
}
