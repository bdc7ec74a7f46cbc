// Prometheus keeps a few callers busy against an embedded rate-limited API, and
// serves weir's metrics for Prometheus to scrape until it is interrupted.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"net"
	"net/http"
	"os"
	"os/signal"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	otelprom "go.opentelemetry.io/otel/exporters/prometheus"
	"go.opentelemetry.io/otel/sdk/metric"

	"github.com/weir/weir"
	"github.com/weir/weir/otelweir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/weirtest"
)

func main() {
	addr := flag.String("listen", "127.0.0.1:9464", "`address` at which to serve /metrics")
	flag.Parse()
	listener, err := net.Listen("tcp", *addr)
	if err != nil {
		log.Fatal(err)
	}
	fmt.Printf("Serving http://%s/metrics; press Ctrl-C to stop.\n", listener.Addr())

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	err = run(ctx, listener)
	stop()
	if err != nil {
		log.Fatal(err)
	}
}

func run(ctx context.Context, listener net.Listener) error {
	registry := prometheus.NewRegistry()
	exporter, err := otelprom.New(otelprom.WithRegisterer(registry))
	if err != nil {
		return err
	}
	observer, err := otelweir.New(otelweir.Config{MeterProvider: metric.NewMeterProvider(metric.WithReader(exporter))})
	if err != nil {
		return err
	}

	api, err := weirtest.New(weirtest.Config{
		Rules:      []weirtest.Rule{{Limit: 600, Window: time.Minute, Dialect: weirtest.XRateLimitEpoch}},
		MinLatency: 20 * time.Millisecond,
		MaxLatency: 60 * time.Millisecond,
	})
	if err != nil {
		return err
	}
	transport, err := weir.New(weir.Config{
		Base:    api, // answers in this process, whatever the URL
		Limits:  []quota.Limit{quota.PerSecond(20), quota.PerDay(50_000)},
		OnEvent: observer.OnEvent,
	})
	if err != nil {
		return err
	}
	defer transport.Close()
	if _, err := observer.Watch(transport); err != nil {
		return err
	}

	var callers sync.WaitGroup
	defer callers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	for range 8 {
		callers.Go(func() { keepCalling(ctx, &http.Client{Transport: transport}) })
	}

	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(registry, promhttp.HandlerOpts{}))
	server := &http.Server{Handler: mux, ReadHeaderTimeout: 10 * time.Second}
	context.AfterFunc(ctx, func() { server.Close() })
	if err := server.Serve(listener); ctx.Err() == nil {
		return err
	}
	return nil
}

func keepCalling(ctx context.Context, client *http.Client) {
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://api.example/v1/orders", nil)
	for err == nil {
		var resp *http.Response
		if resp, err = client.Do(req); err == nil {
			resp.Body.Close()
		}
	}
	if ctx.Err() == nil {
		log.Print(err)
	}
}
