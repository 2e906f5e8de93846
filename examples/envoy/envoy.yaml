# Envoy asks limiter about each request: see ../decide.toml. The application is on port 3000.

static_resources:
  listeners:
    - address:
        socket_address: { address: 0.0.0.0, port_value: 80 }
      filter_chains:
        - filters:
            - name: envoy.filters.network.http_connection_manager
              typed_config:
                "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
                stat_prefix: web
                # Appends the client to X-Forwarded-For. Without it, clients name themselves.
                use_remote_address: true
                route_config:
                  virtual_hosts:
                    - name: application
                      domains: ["*"]
                      routes:
                        - match: { prefix: / }
                          route: { cluster: application }
                http_filters:
                  # ext_authz takes a 5xx for a failure, so limiter sends a refusal such as a
                  # waiting room's 503 as a 429. This restores its status.
                  - name: envoy.filters.http.lua
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.lua.v3.Lua
                      default_source_code:
                        inline_string: |
                          function envoy_on_response(handle)
                            local headers = handle:headers()
                            local status = headers:get("x-limiter-status")
                            if status then
                              headers:replace(":status", status)
                              headers:remove("x-limiter-status")
                            end
                          end
                  - name: envoy.filters.http.ext_authz
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.ext_authz.v3.ExtAuthz
                      # While limiter is down, serve everyone. Without this line, everyone gets a 403.
                      failure_mode_allow: true
                      # Rules may read any header, and by default Envoy sends almost none.
                      allowed_headers:
                        patterns: [{ safe_regex: { regex: ".*" } }]
                      # With this one, a request for /nginx would pass for a subrequest of nginx's.
                      disallowed_headers:
                        patterns: [{ exact: x-forwarded-uri }]
                      http_service:
                        server_uri: { uri: "http://limiter", cluster: limiter, timeout: 2s }
                        path_prefix: /check
                        authorization_response:
                          allowed_client_headers_on_success:
                            patterns:
                              - prefix: ratelimit
                              - prefix: x-ratelimit-
                              - exact: set-cookie
                              - exact: cache-control
                  - name: envoy.filters.http.router
                    typed_config:
                      "@type": type.googleapis.com/envoy.extensions.filters.http.router.v3.Router

  clusters:
    - name: limiter
      load_assignment:
        cluster_name: limiter
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    pipe: { path: /run/limiter/decide.sock }
    - name: application
      load_assignment:
        cluster_name: application
        endpoints:
          - lb_endpoints:
              - endpoint:
                  address:
                    socket_address: { address: 127.0.0.1, port_value: 3000 }
