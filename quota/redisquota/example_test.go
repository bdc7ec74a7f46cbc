package redisquota_test

import (
	"log"
	"net/http"

	"github.com/redis/go-redis/v9"

	"github.com/weir/weir"
	"github.com/weir/weir/quota"
	"github.com/weir/weir/quota/redisquota"
)

// Every replica runs this, and together they send 100 calls a second.
func Example() {
	rdb := redis.NewClient(&redis.Options{Addr: "localhost:6379"})
	defer rdb.Close()

	store, err := redisquota.New(rdb, redisquota.Config{Replicas: 8})
	if err != nil {
		log.Println(err)
		return
	}
	defer store.Close()

	transport, err := weir.New(weir.Config{Store: store, Limits: []quota.Limit{quota.PerSecond(100)}})
	if err != nil {
		log.Println(err)
		return
	}
	defer transport.Close()

	client := &http.Client{Transport: transport}
	if resp, err := client.Get("https://api.example.com/v1/orders"); err == nil {
		resp.Body.Close()
	}
}
