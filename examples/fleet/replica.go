package main

import (
	"context"
	"errors"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/quota/redisquota"
)

// The environment variables that make this program a replica.
const (
	apiVar   = "WEIR_FLEET_API"
	redisVar = "WEIR_FLEET_REDIS"
)

// runReplica keeps eight callers busy until its standard input closes, which it
// also does if the parent dies.
func runReplica(api, redisURL string) error {
	rdb, err := dial(redisURL)
	if err != nil {
		return err
	}
	defer rdb.Close()
	store, err := redisquota.New(rdb, redisquota.Config{
		Prefix:   "weir-example",
		Timeout:  time.Second, // many processes start at once on one machine
		Replicas: maxReplicas, // used only while Redis is down
	})
	if err != nil {
		return err
	}
	defer store.Close()

	// Every replica is told the whole limit, not a part of it.
	transport, err := weir.New(weir.Config{Limits: []quota.Limit{quota.PerSecond(rate)}, Store: store})
	if err != nil {
		return err
	}
	defer transport.Close()
	client := &http.Client{Transport: transport}

	ctx, stop := context.WithCancelCause(context.Background())
	go func() {
		_, err := io.Copy(io.Discard, os.Stdin)
		stop(err)
	}()
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() { stop(keepCalling(ctx, client, api)) })
	}
	callers.Wait()
	if err := context.Cause(ctx); !errors.Is(err, context.Canceled) {
		return err
	}
	return nil
}

func keepCalling(ctx context.Context, client *http.Client, url string) error {
	for {
		req, err := http.NewRequestWithContext(ctx, http.MethodGet, url, nil)
		if err != nil {
			return err
		}
		resp, err := client.Do(req)
		if err != nil {
			return err
		}
		resp.Body.Close()
	}
}

func dial(redisURL string) (*redis.Client, error) {
	if redisURL = strings.TrimSpace(redisURL); !strings.Contains(redisURL, "://") {
		redisURL = "redis://" + redisURL
	}
	opts, err := redis.ParseURL(redisURL)
	if err != nil {
		// The parser's own error may quote a password.
		return nil, errors.New("the URL is not of the form redis://[user:password@]host:port[/db]")
	}
	return redis.NewClient(opts), nil
}
