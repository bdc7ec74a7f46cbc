package main

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
)

// TestMain lets the test binary stand in for the program when it starts replicas.
func TestMain(m *testing.M) {
	if os.Getenv(apiVar) != "" {
		main()
		return
	}
	m.Run()
}

// The pace is not checked, since on real time it depends on the machine.
func TestEveryProcessGetsTurnsThroughRedis(t *testing.T) {
	server := miniredis.RunT(t)
	r, err := runFleet(options{replicas: 3, length: time.Second, redisURL: server.Addr()})
	if err != nil {
		t.Fatal(err)
	}
	if len(r.accepted) != 3 || slices.Min(r.accepted) == 0 || len(server.Keys()) == 0 {
		t.Errorf("got %+v and the keys %q, want calls from 3 replicas, counted in Redis", r, server.Keys())
	}
}

func TestBadRedisURLIsNotQuoted(t *testing.T) {
	_, err := runFleet(options{replicas: 1, redisURL: "redis://user:s3cret@127.0.0.1:port"})
	if err == nil || !strings.HasPrefix(err.Error(), "-redis: ") || strings.Contains(err.Error(), "s3cret") {
		t.Errorf("got %v, want an error that names the flag and not the password", err)
	}
}
